// A thread that calls a function at intervals.
#pragma once

#include <functional>
#include <thread>
#include <utility>

#include "absl/synchronization/notification.h"
#include "absl/time/time.h"

namespace mekong::process {

// Declare it after whatever `tick` uses.
class Ticker {
 public:
  Ticker(absl::Duration period, std::function<void()> tick)
      : thread_([this, period, tick = std::move(tick)] {
          while (!stop_.WaitForNotificationWithTimeout(period)) tick();
        }) {}
  ~Ticker() { stop_.Notify(); }

 private:
  absl::Notification stop_;
  std::jthread thread_;
};

}  // namespace mekong::process
