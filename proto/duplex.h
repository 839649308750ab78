// One end of a bidirectional gRPC stream that any thread may write to without blocking.
#pragma once

#include <deque>
#include <memory>
#include <utility>

#include "absl/synchronization/mutex.h"

namespace mekong::wire {

// `Reactor` is gRPC's client or server reactor, which allows one read and one write at a time.
template <typename Reactor, typename In, typename Out>
class Duplex : public Reactor {
 protected:
  void BeginReading() { this->StartRead(&incoming_); }

  // Does nothing once the stream is ending.
  void Write(std::shared_ptr<const Out> message) {
    absl::MutexLock lock(mutex_);
    if (ending_) return;
    outgoing_.push_back(std::move(message));
    if (outgoing_.size() == 1) this->StartWrite(outgoing_.front().get());
  }

  // Leads to OnQuiet once what is queued has been written.
  void End() {
    {
      absl::MutexLock lock(mutex_);
      if (std::exchange(ending_, true) || !outgoing_.empty()) return;
    }
    OnQuiet();
  }

  // One at a time, on gRPC's threads.
  virtual void OnMessage(In message) = 0;
  // Called once. No operation will be started any more.
  virtual void OnQuiet() = 0;

 private:
  void OnReadDone(bool ok) final {
    if (!ok) return End();
    OnMessage(std::move(incoming_));
    absl::MutexLock lock(mutex_);
    if (!ending_) this->StartRead(&incoming_);
  }

  void OnWriteDone(bool ok) final {
    {
      absl::MutexLock lock(mutex_);
      outgoing_.pop_front();
      if (!ok) {
        outgoing_.clear();
        ending_ = true;
      }
      if (!outgoing_.empty()) return this->StartWrite(outgoing_.front().get());
      if (!ending_) return;
    }
    OnQuiet();
  }

  In incoming_;
  absl::Mutex mutex_;
  std::deque<std::shared_ptr<const Out>> outgoing_;  // the first is being written
  bool ending_ = false;
};

}  // namespace mekong::wire
