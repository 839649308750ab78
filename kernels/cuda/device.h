// The CUDA backend. A build without MEKONG_CUDA has these functions too, and finds no device.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/device.h"

namespace mekong::kernels::cuda {

// Zero also where there is no driver.
int DeviceCount();

absl::StatusOr<std::unique_ptr<Device>> MakeDevice(int ordinal);

}  // namespace mekong::kernels::cuda
