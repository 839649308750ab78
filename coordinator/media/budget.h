#pragma once

#include <cstdint>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace mekong::coordinator {

// An amount that threads borrow from. It must outlive its leases.
class Budget {
 public:
  using Lease = std::shared_ptr<const void>;  // gives its amount back when the last copy goes

  explicit Budget(int64_t size) : room_(size) {}

  // Null if there is no room in time.
  Lease Borrow(int64_t amount, absl::Duration patience) {
    const auto has_room = [&] { return room_ >= amount; };
    absl::MutexLock lock(mutex_);
    if (!mutex_.AwaitWithTimeout(absl::Condition(&has_room), patience)) return nullptr;
    room_ -= amount;
    return {this, [amount](Budget* self) {
              absl::MutexLock lock(self->mutex_);
              self->room_ += amount;
            }};
  }

 private:
  absl::Mutex mutex_;
  int64_t room_;
};

}  // namespace mekong::coordinator
