// Stands in for the backend in a build without CUDA.
#include "kernels/cuda/device.h"

namespace mekong::kernels::cuda {

int DeviceCount() { return 0; }
int64_t DeviceBytes() { return 0; }

absl::StatusOr<std::unique_ptr<Device>> MakeDevice(int /*ordinal*/) {
  return absl::FailedPreconditionError(
      "this build has no CUDA backend: use --device cpu, or configure with -DMEKONG_CUDA=ON");
}

}  // namespace mekong::kernels::cuda
