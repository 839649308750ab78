// What tests and the stand-in for NCCL need from the stand-in for the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <functional>

#include "tests/fibers/memory.h"

namespace mekong::fibers {

// Tried in stream order until it returns true. A graph runs a new copy of it each time.
using Task = std::function<bool()>;

// A task that `starts_early` does so without waiting for the kernel before it, which must therefore be one
// that lets nothing start early.
void Enqueue(cudaStream_t stream, Task task, bool starts_early = false);

cudaError_t Allocate(void** pointer, size_t bytes, Memory::Kind kind);
cudaError_t Free(void* pointer, Memory::Kind kind);
Memory::Kind KindOf(const void* pointer, size_t bytes);

// Kernels so far, counted as they are queued or captured.
int64_t Launches();

// Runs all that is queued, in every stream.
void FinishAllWork();

}  // namespace mekong::fibers
