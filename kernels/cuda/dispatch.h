#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/stream.h"
#include "kernels/ops.h"

namespace mekong::kernels::cuda {

void Dispatch(const Op& op, Stream& stream);

// A kernel that does nothing, and lets no other start early.
using Kernel = void (*)();
Kernel EmptyKernel();

}  // namespace mekong::kernels::cuda
