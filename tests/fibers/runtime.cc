// Streams, events and graphs. Work runs as late as it can: when the host asks whether it is done.
//
// MEKONG_FIBERS_CAPABILITY=80 takes the portable kernels, with the least shared memory that a supported GPU
// has. The default is 90, an H100.
//
// MEKONG_FIBERS_HOLLOW_GIB=78 gives a GPU with that much memory and all of an H100's multiprocessors, for
// models of full size. It checks each launch and copy but runs none, and whatever is read from it is zero.
#include "tests/fibers/runtime.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "absl/log/check.h"
#include "tests/fibers/block.h"

namespace mekong::fibers {
namespace {

using Clock = std::chrono::steady_clock;

// One or the other.
struct Work {
  std::shared_ptr<const Kernel> kernel;
  Task task;
};

}  // namespace
}  // namespace mekong::fibers

struct CUgraph_st {
  std::vector<mekong::fibers::Work> nodes;
};
struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
  int device;
  std::deque<mekong::fibers::Work> queue;
  std::unique_ptr<CUgraph_st> capture;
  bool lets_next_start = false;  // the newest work is a kernel that does so before it ends
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  std::shared_ptr<std::optional<mekong::fibers::Clock::time_point>> time;
};

namespace mekong::fibers {
namespace {

constexpr int kDevices = 8;
constexpr int kMultiprocessors = 3;  // few, so that kernels which loop over tiles do loop
constexpr int kHollowMultiprocessors = 132;
constexpr size_t kMemoryBytes = size_t{2} << 30;
constexpr int kDefaultSharedBytes = 48 * 1024;
constexpr size_t kQueueDepth = 1024;  // beyond which a launch blocks

thread_local int current_device = 0;

int Capability() {
  const char* chosen = std::getenv("MEKONG_FIBERS_CAPABILITY");
  return chosen != nullptr && std::strcmp(chosen, "80") == 0 ? 80 : 90;
}

int SharedBytes() { return Capability() >= 90 ? kMaxSharedBytes : 99 * 1024; }

std::optional<size_t> HollowBytes() {
  const char* gib = std::getenv("MEKONG_FIBERS_HOLLOW_GIB");
  return gib != nullptr ? std::optional<size_t>(std::stod(gib) * 0x1p30) : std::nullopt;
}

// The whole GPU. One host thread at a time is inside.
struct Gpu {
  struct Started {
    std::unique_ptr<Block> block;
    int64_t index;
  };

  void Push(cudaStream_t stream, Work work) {
    CHECK_EQ(stream->device, current_device) << "this thread has not chosen the stream's device";
    stream->lets_next_start = work.kernel && work.kernel->starts_early;
    if (stream->capture) return stream->capture->nodes.push_back(std::move(work));
    stream->queue.push_back(std::move(work));
  }

  Started Start(const Kernel& kernel) {
    if (idle_blocks.empty()) idle_blocks.push_back(std::make_unique<Block>());
    Started one = {std::move(idle_blocks.back()), static_cast<int64_t>(random() % BlockCount(kernel))};
    idle_blocks.pop_back();
    one.block->Start(kernel, one.index, /*early=*/true);
    return one;
  }

  // Runs the first of `queue`. One block of each kernel that may overlap it starts before it has ended its
  // wait.
  void RunKernel(const std::deque<Work>& queue) {
    while (started.size() < queue.size()) {
      const Kernel* next = queue[started.size()].kernel.get();
      if (!started.empty() && (next == nullptr || !next->starts_early)) break;
      if (started.size() > 1 && !started.back().block->opened()) break;
      started.push_back(Start(*next));
    }
    auto [block, begun] = std::move(started.front());
    started.pop_front();
    block->Finish();
    const Kernel& kernel = *queue[0].kernel;
    const int64_t count = BlockCount(kernel), first = random() % count, step = random() % 2 ? 1 : count - 1;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t index = (first + i * step) % count;
      if (index == begun) continue;
      block->Start(kernel, index, /*early=*/false);
      block->Finish();
    }
    idle_blocks.push_back(std::move(block));
  }

  // Until `enough` says so, the queue is empty, or a task must wait for another process.
  template <class Enough>
  void Advance(cudaStream_t stream, Enough enough) {
    std::deque<Work>& queue = stream->queue;
    if (queue.empty() || enough()) return;
    memory.SetReachable(true);
    for (; !queue.empty() && !enough(); queue.pop_front()) {
      if (queue[0].kernel) {
        RunKernel(queue);
      } else if (!queue[0].task()) {
        std::this_thread::sleep_for(std::chrono::microseconds(200));
        break;
      }
    }
    memory.SetReachable(false);
  }

  void Finish(cudaStream_t stream) {
    CHECK(!stream->capture) << "a stream cannot be waited for while it is captured";
    while (!stream->queue.empty()) Advance(stream, [] { return false; });
  }

  void MakeRoom(cudaStream_t stream) {
    const auto has_room = [&] { return stream->queue.size() < kQueueDepth && started.empty(); };
    while (!stream->capture && !has_room()) Advance(stream, has_room);
  }

  void FinishAll() {
    for (cudaStream_t stream : streams) Finish(stream);
  }

  static int64_t BlockCount(const Kernel& kernel) {
    return int64_t{kernel.blocks.x} * kernel.blocks.y * kernel.blocks.z;
  }

  std::mutex mutex;
  const bool hollow = HollowBytes().has_value();
  Memory memory{HollowBytes().value_or(kMemoryBytes)};
  std::vector<cudaStream_t> streams;
  std::unordered_map<const void*, int> shared_limits;
  std::vector<std::unique_ptr<Block>> idle_blocks;
  std::deque<Started> started;  // one for each of the first kernels of the queue that is advancing
  int64_t launches = 0;
  std::minstd_rand random;
};

class LockedGpu {
 public:
  Gpu* operator->() const { return &TheGpu(); }

 private:
  static Gpu& TheGpu() {
    static auto* const gpu = new Gpu;
    return *gpu;
  }

  std::lock_guard<std::mutex> lock_{TheGpu().mutex};
};

template <class T>
cudaError_t Give(T* target, std::type_identity_t<T> value) {
  *target = value;
  return cudaSuccess;
}

template <class T>
cudaError_t Delete(T* object) {
  delete object;
  return cudaSuccess;
}

template <class Action>
cudaError_t Do(cudaStream_t stream, const Action& action) {
  Enqueue(stream, [action] { return action(), true; });
  return cudaSuccess;
}

}  // namespace

void Enqueue(cudaStream_t stream, Task task, bool starts_early) {
  const LockedGpu gpu;
  CHECK(!(starts_early && stream->lets_next_start)) << "this work would race with the kernel before it";
  gpu->Push(stream, {.task = std::move(task)});
}

cudaError_t Launch(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> body) {
  const LockedGpu gpu;
  const dim3 grid = config.gridDim, block = config.blockDim;
  CHECK(grid.x > 0 && grid.x <= INT32_MAX && grid.y > 0 && grid.y <= 65535 && grid.z > 0 && grid.z <= 65535)
      << "a grid of " << grid.x << " x " << grid.y << " x " << grid.z;
  CHECK(block.x > 0 && block.x <= kMaxThreads && block.x % kLanes == 0 && block.y == 1 && block.z == 1)
      << "a block of " << block.x << " threads";
  CHECK_LE(config.dynamicSmemBytes,
           gpu->shared_limits.try_emplace(kernel, kDefaultSharedBytes).first->second);
  const bool early = config.numAttrs > 0 && config.attrs->val.programmaticStreamSerializationAllowed;
  CHECK(!early || Capability() >= 90) << "the portable kernels cannot wait for the previous one";
  ++gpu->launches;
  if (gpu->hollow) return cudaSuccess;
  gpu->MakeRoom(config.stream);
  gpu->Push(
      config.stream,
      {.kernel = std::make_shared<Kernel>(Kernel{kernel, std::move(body), grid, static_cast<int>(block.x),
                                                 static_cast<int>(config.dynamicSmemBytes), early})});
  return cudaSuccess;
}

cudaError_t Allocate(void** pointer, size_t bytes, Memory::Kind kind) {
  *pointer = LockedGpu()->memory.Allocate(bytes, kind);
  return *pointer != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t Free(void* pointer, Memory::Kind kind) {
  FinishAllWork();
  LockedGpu()->memory.Free(pointer, kind);
  return cudaSuccess;
}

Memory::Kind KindOf(const void* pointer, size_t bytes) { return LockedGpu()->memory.KindOf(pointer, bytes); }

int64_t Launches() { return LockedGpu()->launches; }

void FinishAllWork() { LockedGpu()->FinishAll(); }

}  // namespace mekong::fibers

using namespace mekong::fibers;

const char* cudaGetErrorString(cudaError_t error) {
  return std::array{"no error", "out of memory", "invalid device ordinal", "device not ready"}[error];
}
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return Give(count, kDevices); }
cudaError_t cudaSetDevice(int device) {
  return device >= 0 && device < kDevices ? Give(&current_device, device) : cudaErrorInvalidDevice;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  return Give(properties, {"CUDA on host fibers", Capability() / 10, 0,
                           HollowBytes() ? kHollowMultiprocessors : kMultiprocessors,
                           static_cast<size_t>(SharedBytes()), HollowBytes().value_or(kMemoryBytes)});
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  return Give(attributes, {Capability()});
}
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute /*attribute*/, int value) {
  CHECK_LE(value, SharedBytes());
  LockedGpu()->shared_limits[kernel] = value;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = LockedGpu()->memory.capacity();
  return Give(free, LockedGpu()->memory.FreeBytes());
}
cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return Allocate(pointer, bytes, Memory::Kind::kDevice);
}
cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return Allocate(pointer, bytes, Memory::Kind::kPinned);
}
cudaError_t cudaFree(void* pointer) { return Free(pointer, Memory::Kind::kDevice); }
cudaError_t cudaFreeHost(void* pointer) { return Free(pointer, Memory::Kind::kPinned); }

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  KindOf(to, bytes);
  return Do(stream, [=] { Memory::Fill(to, value, bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const bool to_host = KindOf(to, bytes) == Memory::Kind::kPinned;
  KindOf(from, bytes);
  CHECK_GE(std::abs(static_cast<char*>(to) - static_cast<const char*>(from)), bytes)
      << "a copy overlaps itself";
  if (LockedGpu()->hollow) return to_host ? cudaMemsetAsync(to, 0, bytes, stream) : cudaSuccess;
  return Do(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return Give(stream, LockedGpu()->streams.emplace_back(new CUstream_st{current_device}));
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const LockedGpu gpu;
  gpu->Finish(stream);
  std::erase(gpu->streams, stream);
  return Delete(stream);
}
cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* device) { return Give(device, stream->device); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  LockedGpu()->Finish(stream);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return Give(event, new CUevent_st); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return Delete(event); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  CHECK(!stream->capture) << "a captured event can never be queried";
  *event = {stream, std::make_shared<std::optional<Clock::time_point>>()};
  return Do(stream, [time = event->time] { *time = Clock::now(); });
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto reached = [&] { return event->time->has_value(); };
  LockedGpu()->Advance(event->stream, reached);
  return reached() ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  CHECK(*start->time && *end->time) << "an event has not been reached";
  return Give(milliseconds, std::chrono::duration<float, std::milli>(**end->time - **start->time).count());
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  const LockedGpu gpu;
  CHECK(!stream->capture) << "captures cannot nest";
  stream->capture = std::make_unique<CUgraph_st>();
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return Give(status, stream->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const LockedGpu gpu;
  CHECK(stream->capture) << "no capture has begun";
  return Give(graph, stream->capture.release());
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return Give(executable, new CUgraphExec_st{*graph});
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const LockedGpu gpu;
  CHECK(!stream->capture) << "a graph cannot be launched into a capture";
  // Nothing overlaps across a graph's ends.
  const Work edge = {.task = [] { return true; }};
  gpu->Push(stream, edge);
  for (const Work& node : executable->nodes) gpu->Push(stream, node);
  gpu->Push(stream, edge);
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return Delete(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return Delete(executable); }
