// mekong.v1.Inference, with reflection and health checks.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/front/front.h"

namespace mekong::coordinator {

// Thread-safe.
class GrpcFront {
 public:
  // `path` must outlive it.
  static absl::StatusOr<std::unique_ptr<GrpcFront>> Listen(const FrontOptions& options, RequestPath& path);
  // Cuts the calls that are still open.
  virtual ~GrpcFront() = default;

  virtual std::string address() const = 0;
  virtual void SetReady(bool ready) = 0;
  // Closes the port, and lets open calls go on until the deadline.
  virtual void Shutdown(absl::Time deadline) = 0;
};

}  // namespace mekong::coordinator
