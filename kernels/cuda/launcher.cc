#include "kernels/cuda/launcher.h"

#include <nccl.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/cuda/dispatch.h"

namespace mekong::kernels::cuda {
namespace {

constexpr int kAlignment = 256;
constexpr int kDefaultSharedBytes = 48 * 1024;

double Gib(size_t bytes) { return static_cast<double>(bytes) / (1 << 30); }

absl::Status OutOfMemory(int64_t bytes, Placement placement) {
  cudaGetLastError();  // the device is still sound
  if (placement == Placement::kHost) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("too little memory: %.2f GiB of host memory could not be pinned", Gib(bytes)));
  }
  size_t free = 0, total = 0;
  cudaMemGetInfo(&free, &total);
  return absl::ResourceExhaustedError(
      absl::StrFormat("too little GPU memory: %.2f GiB more are needed, and %.2f of its %.2f GiB are free; "
                      "raise --tp, or stop "
                      "other programs that use the GPU",
                      Gib(bytes), Gib(free), Gib(total)));
}

using Event = std::unique_ptr<CUevent_st, Destroyer<cudaEventDestroy>>;

class CudaFence final : public Fence {
 public:
  CudaFence(Event event, absl::Status status) : event_(std::move(event)), status_(std::move(status)) {}

  absl::StatusOr<bool> Reached() override {
    ABSL_RETURN_IF_ERROR(status_);
    const cudaError_t result = cudaEventQuery(event_.get());
    if (result == cudaErrorNotReady) return false;
    ABSL_RETURN_IF_ERROR(ToStatus(result));
    return true;
  }

  float SecondsSince(const Fence& earlier) override {
    float milliseconds = 0;
    cudaEventElapsedTime(&milliseconds, static_cast<const CudaFence&>(earlier).event_.get(), event_.get());
    return milliseconds / 1000;
  }

 private:
  Event event_;
  absl::Status status_;  // of all that was queued before it
};

// The name of the op's range in a profile.
template <class T>
const char* NameOf(const T& /*op*/) {
  static const std::string name = [](std::string_view signature) {
    signature.remove_prefix(signature.find("kernels::", signature.find("T = ")) +
                            std::string_view("kernels::").size());
    return std::string(signature.substr(0, signature.find_first_of("<;]")));
  }(__PRETTY_FUNCTION__);
  return name.c_str();
}

}  // namespace

absl::Status ToStatus(cudaError_t result) {
  if (result == cudaSuccess) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("CUDA failed: ", cudaGetErrorString(result)));
}

std::unique_ptr<Fence> MarkStream(cudaStream_t stream, absl::Status status) {
  cudaEvent_t event = nullptr;
  status.Update(ToStatus(cudaEventCreate(&event)));
  if (status.ok()) status = ToStatus(cudaEventRecord(event, stream));
  return std::make_unique<CudaFence>(Event(event), std::move(status));
}

absl::StatusOr<Buffer> AllocateRaw(int64_t bytes, Placement placement) {
  const size_t size = std::max<int64_t>(bytes, 1);
  void* memory = nullptr;
  if (placement == Placement::kCollective) {
    if (ncclMemAlloc(&memory, size) != ncclSuccess) return OutOfMemory(bytes, placement);
    return Buffer(static_cast<std::byte*>(memory), ncclMemFree);
  }
  const bool host = placement == Placement::kHost;
  const cudaError_t result = host ? cudaMallocHost(&memory, size) : cudaMalloc(&memory, size);
  if (result == cudaErrorMemoryAllocation) return OutOfMemory(bytes, placement);
  ABSL_RETURN_IF_ERROR(ToStatus(result));
  return Buffer(static_cast<std::byte*>(memory), host ? cudaFreeHost : cudaFree);
}

Launcher::Launcher(const Gpu& gpu) : gpu_(gpu) {
  Note(cudaStreamCreateWithFlags(&config_.stream, cudaStreamNonBlocking));
  early_start_.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start_.val.programmaticStreamSerializationAllowed = 1;
  config_.attrs = &early_start_;
}

Launcher::~Launcher() {
  if (handle() != nullptr) cudaStreamDestroy(handle());
}

void Launcher::Note(cudaError_t result) {
  if (result != cudaSuccess) Note(ToStatus(result));
}

void Launcher::Run(const Op& op) {
  scratch_.taken = counters_.taken = 0;
  const int64_t launches_before = launches_;
  nvtxRangePushA(std::visit([](const auto& chosen) { return NameOf(chosen); }, op));
  Dispatch(op, *this);
  nvtxRangePop();
  const bool projects =
      std::holds_alternative<Linear>(op) || std::holds_alternative<Fused<AddNorm, Linear>>(op);
  follows_projection_ = projects && launches_ > launches_before && !opened_early_;
}

absl::Status Launcher::Reserve(absl::FunctionRef<void()> work, absl::FunctionRef<void()> before_moving) {
  scratch_.needed = counters_.needed = 0;
  measuring_ = true;
  work();
  measuring_ = false;
  for (Region* region : {&scratch_, &counters_}) {
    if (region->needed <= region->size) continue;
    before_moving();
    region->memory.reset();
    region->size = 0;
    ABSL_ASSIGN_OR_RETURN(region->memory, AllocateRaw(region->needed, Placement::kDevice));
    region->size = region->needed;
  }
  if (counters_.size > 0) Note(cudaMemsetAsync(counters_.memory.get(), 0, counters_.size, handle()));
  Interrupt();
  return status_;
}

void* Launcher::Take(Region& region, int64_t bytes) const {
  const int64_t offset = region.taken;
  region.taken += RoundUp(bytes, kAlignment);
  region.needed = std::max(region.needed, region.taken);
  CHECK(measuring_ || region.taken <= region.size) << "an op needs more scratch memory than was reserved";
  // While measuring these point nowhere, but they still differ from each other, and from null.
  const uintptr_t base = measuring_ ? kAlignment : reinterpret_cast<uintptr_t>(region.memory.get());
  return reinterpret_cast<void*>(base + offset);  // NOLINT(performance-no-int-to-ptr)
}

const cudaLaunchConfig_t* Launcher::Configure(const void* kernel, const Grid& grid) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return nullptr;
  if (grid.shared_bytes > gpu_.shared_bytes) {
    Note(absl::FailedPreconditionError(
        absl::StrFormat("this model needs %d bytes of shared memory in a block, and the GPU has %d",
                        grid.shared_bytes, gpu_.shared_bytes)));
  }
  if (measuring_ || !status_.ok()) return nullptr;
  if (grid.shared_bytes > kDefaultSharedBytes && large_kernels_.insert(kernel).second) {
    Note(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu_.shared_bytes));
  }
  config_.gridDim = grid.blocks;
  config_.blockDim = dim3(grid.threads);
  config_.dynamicSmemBytes = grid.shared_bytes;
  // The portable code has no instruction to wait with, even on a GPU that could start it early.
  config_.numAttrs = gpu_.hopper && overlap_;
  overlap_ = true;
  opened_early_ = grid.opens_early;
  ++launches_;
  return &config_;
}

}  // namespace mekong::kernels::cuda
