#pragma once

#include <atomic>
#include <cstddef>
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

  // Memory that a later loop will read, as `tasks` equal parts.
  struct Later {
    const std::byte* data = nullptr;
    int64_t task_bytes = 0;
    int64_t tasks = 0;
  };
  // From the next loop on, a thread with nothing to do fetches the start of its run into its cache.
  void Announce(const Later& later) { later_ = later; }

 private:
  // The tasks that a thread has left: the first in the low half, the end in the high half.
  struct alignas(64) Share {
    std::atomic<uint64_t> tasks = 0;
    std::atomic<const std::byte*> later = nullptr;
  };

  // Fetches a little at each call, since a processor drops the requests that it has no room for.
  class Fetcher {
   public:
    void Aim(const std::byte* start);
    void operator()();

   private:
    const std::byte* start_ = nullptr;
    int fetched_ = 0;
  };

  void Serve(int thread);
  void Work(int thread);
  uint32_t AwaitLoop(uint32_t seen, Fetcher& fetcher);

  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  alignas(64) Later later_;
  Fetcher callers_fetcher_;
  alignas(64) std::atomic<uint32_t> loop_ = 0;  // counts calls of Run
  const Body* body_ = nullptr;
  std::atomic<int> callers_core_ = -1;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> sleepers_ = 0;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
};

}  // namespace mekong::kernels::cpu
