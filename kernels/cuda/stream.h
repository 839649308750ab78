// What an op needs to start its kernels: the stream, scratch memory and the GPU's limits.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/types.h"

namespace mekong::kernels::cuda {

// Every supported GPU gives a block this much. A kernel that wants more asks Gpu::shared_bytes first.
inline constexpr int kPortableSharedBytes = 99 * 1024;

struct Gpu {
  int multiprocessors;
  int shared_bytes;  // the most for one block
  bool hopper;       // the sm_90a code is loaded, not the portable code
};

struct Grid {
  dim3 blocks;  // may be empty; y and z are at most 65,535
  int threads;  // whole warps
  size_t shared_bytes = 0;
  // The kernel calls LetNextKernelStart() before its wait, so the next one may overlap several.
  bool opens_early = false;
};

// An op's Enqueue also runs once without a GPU's help, to measure its scratch memory: Launch then does
// nothing. So Enqueue never reads device memory, and asks for no more when the op is smaller.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual const Gpu& gpu() const = 0;

  // Whether the work just before this op is a Linear's kernel, which lets this op start only once all before
  // it have ended. The op's first kernel may then touch anything but that kernel's operands before its wait.
  virtual bool FollowsProjection() const = 0;

  // Memory with any contents, aligned to 256 bytes, that is the op's until its last kernel ends.
  template <class T>
  T* Scratch(int64_t count) {
    return static_cast<T*>(TakeScratch(count * sizeof(T)));
  }
  // Likewise, but they are zero, and the op must leave them so.
  virtual int* Counters(int64_t count) = 0;

  // The kernel may start while the one before it still runs. Each of its threads must call
  // WaitForPreviousKernel() before it returns, and before it touches any global memory except weights.
  template <class... Parameters>
  void Launch(void (*kernel)(Parameters...), const Grid& grid,
              std::type_identity_t<Parameters>... arguments) {
    if (const cudaLaunchConfig_t* config = Configure(reinterpret_cast<const void*>(kernel), grid)) {
      Note(cudaLaunchKernelEx(config, kernel, arguments...));
    }
  }

 private:
  virtual void* TakeScratch(int64_t bytes) = 0;
  // Null if there is nothing to launch.
  virtual const cudaLaunchConfig_t* Configure(const void* kernel, const Grid& grid) = 0;
  virtual void Note(cudaError_t result) = 0;
};

}  // namespace mekong::kernels::cuda
