#pragma once

#include <memory>

#include "kernels/device.h"

namespace mekong::kernels::cpu {

// The cores that this process may use, within its affinity mask and its cgroup's quota.
int UsableCores();

// Runs each op before Run returns, on the calling thread and `threads` - 1 others. Results do not depend on
// `threads`.
std::unique_ptr<Device> MakeDevice(int threads);

}  // namespace mekong::kernels::cpu
