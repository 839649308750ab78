#include "coordinator/front/task_queue.h"

#include <utility>

namespace mekong::coordinator {

TaskQueue::TaskQueue(int threads, size_t capacity) : room_(capacity) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
}

TaskQueue::~TaskQueue() {
  absl::MutexLock lock(mutex_);
  stopping_ = true;
}

bool TaskQueue::Post(Task task, size_t cost) {
  absl::MutexLock lock(mutex_);
  if (cost > room_) return false;
  room_ -= cost;
  entries_.push_back({std::move(task), cost});
  return true;
}

void TaskQueue::Work() {
  const auto has_news = [this] { return stopping_ || !entries_.empty(); };
  while (true) {
    Entry entry;
    {
      absl::MutexLock lock(mutex_, absl::Condition(&has_news));
      if (stopping_) return;
      entry = std::move(entries_.front());
      entries_.pop_front();
    }
    std::move(entry.task)();
    if (entry.cost > 0) {
      absl::MutexLock lock(mutex_);
      room_ += entry.cost;
    }
  }
}

}  // namespace mekong::coordinator
