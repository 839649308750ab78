// Runs the op suite on the CUDA backend that is linked in: the real one, or its twin on host fibers.
#include "kernels/cuda/device.h"
#include "tests/kernels/op_test.h"

namespace mekong::kernels {

std::unique_ptr<Device> MakeTestDevice() {
  return cuda::DeviceCount() > 0 ? cuda::MakeDevice(0).value() : nullptr;
}

}  // namespace mekong::kernels
