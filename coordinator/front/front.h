// What clients connect to: the gRPC port and the HTTP port, over one request path.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "coordinator/front/served_model.h"

namespace mekong::coordinator {

class GrpcFront;
class HttpFront;
class Metrics;
class RequestPath;

struct FrontOptions {
  std::string host = "127.0.0.1";
  int grpc_port = 0;                 // 0 picks a free one
  std::optional<int> http_port = 0;  // unset serves no HTTP
  // PEM text. If set, both ports speak only TLS.
  std::string tls_certificate_chain;
  std::string tls_private_key;
  // If set, everything but health checks and /metrics needs `authorization: Bearer KEY`.
  std::string api_key;
  Metrics* metrics = nullptr;  // optional; outlives the Front
};

// Thread-safe. Its life: Listen, Serve, SetReady as workers come and go, Drain. Destroy it before the engine.
class Front {
 public:
  // Opens the ports, so that one in use is reported before a model loads. Until Serve, requests get
  // UNAVAILABLE. Liveness holds from now on: GET /live, and gRPC health for the service "live".
  static absl::StatusOr<std::unique_ptr<Front>> Listen(const FrontOptions& options);
  // Cuts the connections that are still open.
  ~Front();

  // HOST:PORT, as bound. Empty where there is no HTTP.
  std::string grpc_address() const;
  std::string http_address() const;

  // Once. From now on requests go to the engine, which holds or refuses them while it has no workers.
  void Serve(ServedModel model);
  // Readiness, false at first: GET /health and /ready, and gRPC health for "" and "mekong.v1.Inference".
  void SetReady(bool ready);
  // Fails readiness for good, refuses new requests, drains the engine, and returns once the open replies have
  // been written out. Those that take longer than `grace` end with UNAVAILABLE.
  void Drain(absl::Duration grace);

 private:
  Front() = default;

  std::unique_ptr<RequestPath> path_;
  std::unique_ptr<GrpcFront> grpc_;
  std::unique_ptr<HttpFront> http_;
  absl::Mutex mutex_;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace mekong::coordinator
