#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace mekong::kernels::cpu {

// Shares out loops that last microseconds. Idle threads spin, then yield, then sleep. A loop never waits for
// a thread that has not joined it, so having more threads than cores costs little.
class ThreadPool {
 public:
  using Body = absl::FunctionRef<void(int64_t task, int thread)>;

  // The caller of Run is thread 0 of `threads`.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls `body` for each task below `count`, and returns when all are done. Each thread starts with a run of
  // consecutive tasks, then takes from the ends of the others'. One caller at a time, and never from `body`.
  void Run(int64_t count, Body body);
  // The task after `task` in the run that its thread starts with, or `task` at the run's end.
  int64_t LikelyNext(int64_t task, int64_t count) const;

 private:
  // The tasks that a thread has left: the first in the low half, the end in the high half.
  struct alignas(64) Share {
    std::atomic<uint64_t> tasks = 0;
  };

  void Serve(int thread);
  void Work(int thread);
  uint32_t AwaitLoop(uint32_t seen);

  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  alignas(64) std::atomic<uint32_t> loop_ = 0;  // counts calls of Run
  const Body* body_ = nullptr;
  std::atomic<int> callers_core_ = -1;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> sleepers_ = 0;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
};

}  // namespace mekong::kernels::cpu
