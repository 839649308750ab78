// Where workers dial in: checks their credentials, and passes their calls to the membership.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/cluster/membership.h"
#include "process/credentials.h"

namespace mekong::coordinator {

// Who may join from outside the server.
struct WorkerPortOptions {
  std::string host;
  int port = 0;
  std::string token;     // may be empty if `tls` has an authority
  process::TlsPems tls;  // with an authority, workers need a certificate that it signed
};

class WorkerPort {
 public:
  // Without `outside`, only the server's own workers can join. It ticks the membership, which outlives it.
  static absl::StatusOr<std::unique_ptr<WorkerPort>> Listen(const std::optional<WorkerPortOptions>& outside,
                                                            Membership& membership);
  virtual ~WorkerPort() = default;

  // HOST:PORT as bound, or empty.
  virtual std::string address() const = 0;
  // For the server's own workers: a Unix socket, and a token made for it.
  virtual std::string local_address() const = 0;
  virtual std::string local_token() const = 0;
};

// Completes the options with the user's own secret where that is enough, which is on a loopback address.
absl::StatusOr<WorkerPortOptions> Secured(WorkerPortOptions options);

}  // namespace mekong::coordinator
