// A whole server in this process: the fronts, the engine, the cluster's membership and its local workers.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/server_options.h"

namespace mekong::coordinator {

class Server {
 public:
  // Opens the model, listens and starts the local workers, which then load.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);
  // A ready server for this process alone: quiet, gRPC only, on a free port and behind a random API key.
  static absl::StatusOr<std::unique_ptr<Server>> StartPrivate(ServerOptions options);

  // Ends the open streams and the local workers. Those also end when this process is killed.
  virtual ~Server() = default;

  // Blocks until requests are served, or never will be.
  virtual absl::Status AwaitReady() = 0;
  // Refuses new requests, and blocks until the open ones have ended, which after `grace` they are made to.
  virtual void Drain(absl::Duration grace) = 0;

  // HOST:PORT, as bound; empty for a port that is not open.
  virtual std::string grpc_address() const = 0;
  virtual std::string http_address() const = 0;
  virtual std::string worker_address() const = 0;
  virtual std::string api_key() const = 0;
};

}  // namespace mekong::coordinator
