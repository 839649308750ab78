#pragma once

#include <cstddef>
#include <deque>
#include <limits>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"

namespace mekong::coordinator {

// Threads that run tasks in the order of their arrival. Thread-safe.
class TaskQueue {
 public:
  using Task = absl::AnyInvocable<void() &&>;

  // `capacity` bounds the summed cost of the tasks that wait or run.
  explicit TaskQueue(int threads, size_t capacity = std::numeric_limits<size_t>::max());
  // Waits for the running tasks, and drops the others.
  ~TaskQueue();

  // Returns false, and drops the task, if there is no room for its cost.
  bool Post(Task task, size_t cost = 0);

 private:
  struct Entry {
    Task task;
    size_t cost;
  };

  void Work();

  absl::Mutex mutex_;
  std::deque<Entry> entries_ ABSL_GUARDED_BY(mutex_);
  size_t room_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace mekong::coordinator
