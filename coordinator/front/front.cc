#include "coordinator/front/front.h"

#include <utility>

#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "coordinator/front/grpc_front.h"
#include "coordinator/front/http_front.h"
#include "coordinator/front/request_path.h"

namespace mekong::coordinator {
namespace {

// For clients to read what the engine has finished.
constexpr absl::Duration kFlushTime = absl::Seconds(2);

}  // namespace

absl::StatusOr<std::unique_ptr<Front>> Front::Listen(const FrontOptions& options) {
  auto front = absl::WrapUnique(new Front);
  front->path_ = std::make_unique<RequestPath>(options.api_key, options.metrics);
  if (options.http_port) {
    ABSL_ASSIGN_OR_RETURN(front->http_, HttpFront::Listen(options, *front->path_));
  }
  ABSL_ASSIGN_OR_RETURN(front->grpc_, GrpcFront::Listen(options, *front->path_));
  return front;
}

Front::~Front() = default;

std::string Front::grpc_address() const { return grpc_->address(); }

std::string Front::http_address() const { return http_ ? http_->address() : ""; }

void Front::Serve(ServedModel model) { path_->Serve(std::move(model)); }

void Front::SetReady(bool ready) {
  absl::MutexLock lock(mutex_);
  if (draining_) return;
  if (http_) http_->SetReady(ready);
  grpc_->SetReady(ready);
}

void Front::Drain(absl::Duration grace) {
  {
    absl::MutexLock lock(mutex_);
    draining_ = true;
    if (http_) http_->SetReady(false);
    grpc_->SetReady(false);
  }
  path_->Drain(grace);
  const absl::Time deadline = absl::Now() + kFlushTime;
  grpc_->Shutdown(deadline);
  if (http_) http_->AwaitIdle(deadline);
}

}  // namespace mekong::coordinator
