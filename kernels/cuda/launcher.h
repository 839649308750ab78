// A CUDA stream, with the scratch memory of its ops and the first error that it met.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <memory>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/cuda/stream.h"
#include "kernels/device.h"

namespace mekong::kernels::cuda {

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* handle) const { kDestroy(handle); }
};

absl::Status ToStatus(cudaError_t result);

// `status` is that of the work queued so far, which the fence reports if it is an error.
std::unique_ptr<Fence> MarkStream(cudaStream_t stream, absl::Status status = absl::OkStatus());

// On the calling thread's device, and not zeroed.
absl::StatusOr<Buffer> AllocateRaw(int64_t bytes, Placement placement);

class Launcher final : public Stream {
 public:
  // On the calling thread's device.
  explicit Launcher(const Gpu& gpu);
  ~Launcher() override;
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  cudaStream_t handle() const { return config_.stream; }
  const absl::Status& status() const { return status_; }
  void Note(cudaError_t result) override;
  void Note(const absl::Status& status) { status_.Update(status); }

  void Run(const Op& op);
  // Says that the newest work in the stream is not a kernel, so the next one cannot overlap it.
  void Interrupt() { overlap_ = follows_projection_ = false; }

  bool measuring() const { return measuring_; }
  // Gives the scratch memory that `work` needs. If that is more than before, `before_moving` is called first.
  absl::Status Reserve(absl::FunctionRef<void()> work, absl::FunctionRef<void()> before_moving);

  const Gpu& gpu() const override { return gpu_; }
  bool FollowsProjection() const override { return follows_projection_; }
  int* Counters(int64_t count) override { return static_cast<int*>(Take(counters_, count * sizeof(int))); }

 private:
  struct Region {
    Buffer memory;
    int64_t size = 0;
    int64_t taken = 0;   // by the current op
    int64_t needed = 0;  // by the largest that was measured
  };

  void* Take(Region& region, int64_t bytes) const;
  void* TakeScratch(int64_t bytes) override { return Take(scratch_, bytes); }
  const cudaLaunchConfig_t* Configure(const void* kernel, const Grid& grid) override;

  Gpu gpu_;
  absl::Status status_;
  cudaLaunchAttribute early_start_ = {};
  cudaLaunchConfig_t config_ = {};
  absl::flat_hash_set<const void*> large_kernels_;  // those allowed all shared memory
  Region scratch_, counters_;
  bool measuring_ = false;
  bool overlap_ = false;
  bool opened_early_ = false;  // the newest kernel
  bool follows_projection_ = false;
  int64_t launches_ = 0;
};

}  // namespace mekong::kernels::cuda
