// Stands in for NCCL in a build without CUDA.
#include "parallel/communicator.h"

namespace mekong::parallel {

// NOLINTNEXTLINE(performance-unnecessary-value-param): the real one keeps it
absl::StatusOr<std::unique_ptr<Communicator>> ConnectNccl(Rendezvous /*rendezvous*/, void* /*stream*/) {
  return absl::FailedPreconditionError("this build has no NCCL: configure with -DMEKONG_CUDA=ON");
}

}  // namespace mekong::parallel
