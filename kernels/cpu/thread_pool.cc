#include "kernels/cpu/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "hwy/cache_control.h"

namespace mekong::kernels::cpu {
namespace {

// Longer than most waits for another thread's last task, since a yield can give the core away for
// milliseconds.
constexpr auto kSpinTime = std::chrono::microseconds(100);
// Longer than the gap between two steps, since waking a thread takes as long as a small op.
constexpr auto kYieldTime = std::chrono::milliseconds(2);
constexpr uint64_t kEndUnit = uint64_t{1} << 32;

struct Range {
  uint64_t first = 0;
  uint64_t end = 0;
};

// The owner takes several tasks from the front, since each claim waits for the thread's stores to drain. The
// others take one from the back.
Range Claim(std::atomic<uint64_t>& tasks, bool owner) {
  uint64_t both = tasks.load(std::memory_order_relaxed);
  while (true) {
    const uint64_t first = both % kEndUnit, end = both / kEndUnit;
    if (first == end) return {};
    const uint64_t count = 1 + (end - first) / 8;
    if (tasks.compare_exchange_weak(both, owner ? both + count : both - kEndUnit,
                                    std::memory_order_acquire)) {
      return owner ? Range{first, first + count} : Range{end - 1, end};
    }
  }
}

// Spins and then yields until the condition holds, for at most kYieldTime.
template <class Condition, class Meanwhile>
bool Await(Condition condition, Meanwhile& meanwhile) {
  const auto start = std::chrono::steady_clock::now();
  while (!condition()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > kYieldTime) return false;
    if (waited > kSpinTime) {
      std::this_thread::yield();
    } else {
      meanwhile();
      hwy::Pause();
    }
  }
  return true;
}

// Moves this thread to another of its cores, if it has one, and leaves it free to move on.
void LeaveCore(int core) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof(others), &others) == 0) sched_setaffinity(0, sizeof(allowed), &allowed);
}

}  // namespace

void ThreadPool::Fetcher::Aim(const std::byte* start) {
  if (std::exchange(start_, start) != start) fetched_ = 0;
}

void ThreadPool::Fetcher::operator()() {
  constexpr int kMostBytes = 256 << 10, kBytesPerCall = 4096;
  if (start_ == nullptr || fetched_ == kMostBytes) return;
  for (const int end = fetched_ + kBytesPerCall; fetched_ < end; fetched_ += 64) {
    __builtin_prefetch(start_ + fetched_, 0, 2);
  }
}

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back(&ThreadPool::Serve, this, thread);
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++loop_;
  loop_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::Run(int64_t count, Body body) {
  if (count <= 1 || helpers_.empty()) {
    for (int64_t task = 0; task < count; ++task) body(task, 0);
    return;
  }
  body_ = &body;
  callers_core_.store(sched_getcpu(), std::memory_order_relaxed);
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < threads(); ++thread) {
    const uint64_t first = count * thread / threads(), end = count * (thread + 1) / threads();
    shares_[thread].later.store(later_.data + later_.tasks * thread / threads() * later_.task_bytes,
                                std::memory_order_relaxed);
    shares_[thread].tasks.store(first + end * kEndUnit, std::memory_order_release);
  }
  ++loop_;
  if (sleepers_ > 0) loop_.notify_all();

  Work(0);
  const auto finished = [&] { return unfinished_.load(std::memory_order_acquire) == 0; };
  callers_fetcher_.Aim(later_.data);
  callers_fetcher_();
  if (Await(finished, callers_fetcher_)) return;
  while (!finished()) std::this_thread::yield();
}

int64_t ThreadPool::LikelyNext(int64_t task, int64_t count) const {
  const int64_t thread = ((task + 1) * threads() - 1) / count;
  return std::min(task + 1, count * (thread + 1) / threads() - 1);
}

// A thread that is late for one loop may claim tasks of the next. That is safe: a claimed task keeps its loop
// from ending, and body_ is read after the claim.
void ThreadPool::Work(int thread) {
  int64_t done = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    Share& share = shares_[(thread + offset) % threads()];
    for (Range range; range = Claim(share.tasks, offset == 0), range.first < range.end;) {
      done += range.end - range.first;
      for (uint64_t task = range.first; task < range.end; ++task) (*body_)(task, thread);
    }
  }
  if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::Serve(int thread) {
  Fetcher fetcher;
  for (uint32_t loop = AwaitLoop(0, fetcher); !stopping_; loop = AwaitLoop(loop, fetcher)) {
    // Linux likes to wake a thread beside the one that woke it, and can take seconds to part two busy ones.
    if (const int core = sched_getcpu(); core == callers_core_.load(std::memory_order_relaxed))
      LeaveCore(core);
    Work(thread);
    fetcher.Aim(shares_[thread].later.load(std::memory_order_relaxed));
  }
}

uint32_t ThreadPool::AwaitLoop(uint32_t seen, Fetcher& fetcher) {
  if (!Await([&] { return loop_.load(std::memory_order_acquire) != seen; }, fetcher)) {
    ++sleepers_;
    loop_.wait(seen);
    --sleepers_;
  }
  return loop_;
}

}  // namespace mekong::kernels::cpu
