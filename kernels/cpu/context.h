// What an op has to work with on the CPU: threads and scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/types.h"

namespace mekong::kernels::cpu {

// Uninitialised memory, aligned to 64 bytes. It grows to the most that was taken between two resets.
class alignas(64) Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { Release(); }

  template <class T>
  T* Take(int64_t count) {
    return reinterpret_cast<T*>(TakeBytes(count * sizeof(T)));
  }
  template <class T>
  Matrix<T> Take(int rows, int columns) {
    return {Take<T>(int64_t{rows} * columns), rows, columns, columns};
  }
  void Reset();

 private:
  std::byte* TakeBytes(int64_t bytes);
  void Grow(int64_t bytes);
  void Release();

  std::vector<std::byte*> blocks_;  // memory is taken from the last
  int64_t block_bytes_ = 0;
  int64_t total_bytes_ = 0;
  int64_t used_ = 0;
};

class Context {
 public:
  explicit Context(int threads) : pool_(threads), of_thread_(threads) {}

  int threads() const { return pool_.threads(); }
  // For all threads to see. What is taken lasts until the op returns.
  Scratch& shared() { return shared_; }

  // As ThreadPool::Run. What a task takes from its scratch lasts until the task returns.
  void ParallelFor(int64_t count, absl::FunctionRef<void(int64_t task, Scratch& scratch)> body);
  // What the thread that runs `task` of `count` runs next unless it is stolen, or `task` at the end of its
  // run.
  int64_t LikelyNext(int64_t task, int64_t count) const { return pool_.LikelyNext(task, count); }
  void Announce(const ThreadPool::Later& later) { pool_.Announce(later); }
  // For light work, so that a task takes several rows.
  void ForEachRow(int rows, absl::FunctionRef<void(int row)> body);

 private:
  Scratch shared_;
  ThreadPool pool_;
  std::vector<Scratch> of_thread_;
};

}  // namespace mekong::kernels::cpu
