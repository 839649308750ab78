// The CUDA backend. A build without MEKONG_CUDA has these functions too, and finds no device.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/device.h"

namespace mekong::kernels::cuda {

// Zero also where there is no driver.
int DeviceCount();
// All the memory of the first GPU, or zero.
int64_t DeviceBytes();

absl::StatusOr<std::unique_ptr<Device>> MakeDevice(int ordinal);

}  // namespace mekong::kernels::cuda
