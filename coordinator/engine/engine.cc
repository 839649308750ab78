#include "coordinator/engine/engine.h"

#include <pthread.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "coordinator/engine/scheduler.h"

namespace mekong::coordinator {
namespace {

absl::Status ShuttingDown() { return absl::UnavailableError("the server is shutting down"); }

}  // namespace

// Other threads only queue actions. One thread runs them on the scheduler, with no lock held.
class EngineLoop final : public GroupListener {
 public:
  using Action = absl::AnyInvocable<void(Scheduler&)>;

  EngineLoop(const EngineOptions& options, WorkerGroup& workers)
      : options_(options), workers_(workers), scheduler_(options), thread_([this] { Run(); }) {}

  void Stop() {
    {
      absl::MutexLock lock(mutex_);
      draining_ = stopping_ = true;
    }
    thread_.join();
  }

  void Post(Action command) {
    absl::MutexLock lock(mutex_);
    commands_.push_back(std::move(command));
  }

  absl::StatusOr<uint64_t> Submit(EngineRequest request, std::shared_ptr<RequestSink> sink) {
    absl::MutexLock lock(mutex_);
    if (draining_) return ShuttingDown();
    if (absl::Now() >= accept_until_) return absl::UnavailableError("the workers are not ready");
    ABSL_RETURN_IF_ERROR(CheckFits(request, options_, device_pages_));
    if (OpenRequests() >= options_.max_open_requests) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "the queue is full, with %d requests; try again later", options_.max_open_requests));
    }
    const uint64_t id = ++submitted_;
    commands_.push_back(
        [this, id, request = std::move(request), sink = std::move(sink)](Scheduler& scheduler) mutable {
          added_ = id;
          scheduler.Add(id, std::move(request), std::move(sink));
        });
    return id;
  }

  EngineStats Stats() const {
    absl::MutexLock lock(mutex_);
    EngineStats stats = stats_;
    stats.ready = accept_until_ == absl::InfiniteFuture() && !draining_;
    stats.waiting_requests = OpenRequests() - stats.running_requests;
    return stats;
  }

  void Drain(absl::Duration grace) {
    absl::MutexLock lock(mutex_);
    draining_ = true;
    const absl::Condition idle(this, &EngineLoop::IsIdle);
    if (mutex_.AwaitWithTimeout(idle, grace)) return;
    commands_.push_back([](Scheduler& scheduler) { scheduler.AbortAll(ShuttingDown()); });
    mutex_.Await(idle);
  }

  void OnGroupFormed(int epoch, const wire::PoolSize& pool) override {
    const int longest = PoolTokens(options_, pool.device_pages());
    LOG_IF(INFO, longest < options_.limits.max_model_len())
        << "the cache memory limits a prompt and its reply to " << longest << " tokens, not "
        << options_.limits.max_model_len();
    absl::MutexLock lock(mutex_);
    device_pages_ = pool.device_pages();
    accept_until_ = absl::InfiniteFuture();
    news_.push_back([this, epoch, pool](Scheduler& scheduler) {
      epoch_ = epoch;
      scheduler.OnGroupFormed(pool);
    });
  }

  void OnStepResult(wire::StepResult result) override {
    absl::MutexLock lock(mutex_);
    news_.push_back([result = std::move(result)](Scheduler& scheduler) { scheduler.OnStepResult(result); });
  }

  void OnGroupLost(const absl::Status& /*cause*/) override {
    absl::MutexLock lock(mutex_);
    const absl::Time now = absl::Now();
    accept_until_ = std::min(accept_until_, now + options_.recovery_timeout);
    news_.push_back([now](Scheduler& scheduler) { scheduler.OnGroupLost(now); });
  }

 private:
  int OpenRequests() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return submitted_ - ended_; }
  bool IsIdle() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return OpenRequests() == 0; }
  bool HasWork() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || !commands_.empty() || !news_.empty();
  }

  void Run() {
    pthread_setname_np(pthread_self(), "engine");
    while (AwaitWork()) {
      // One result at a time, so that what the sinks ask for takes effect before the next.
      RunCommands();
      if (Action news = TakeNews()) news(scheduler_);
      RunCommands();
      scheduler_.Expire(absl::Now());
      while (std::optional<wire::Step> step = scheduler_.NextStep()) workers_.Send(epoch_, *std::move(step));
    }
    RunCommands();
    scheduler_.AbortAll(ShuttingDown());
  }

  // Also publishes the stats. False when it is time to stop.
  bool AwaitWork() {
    absl::MutexLock lock(mutex_);
    stats_ = scheduler_.Stats();
    ended_ = added_ - stats_.waiting_requests - stats_.running_requests;
    mutex_.AwaitWithDeadline(absl::Condition(this, &EngineLoop::HasWork), scheduler_.NextExpiry());
    return !stopping_;
  }

  void RunCommands() {
    std::vector<Action> commands;
    {
      absl::MutexLock lock(mutex_);
      commands.swap(commands_);
    }
    for (Action& command : commands) command(scheduler_);
  }

  Action TakeNews() {
    absl::MutexLock lock(mutex_);
    if (news_.empty()) return nullptr;
    Action news = std::move(news_.front());
    news_.pop_front();
    return news;
  }

  const EngineOptions options_;
  WorkerGroup& workers_;

  mutable absl::Mutex mutex_;
  std::vector<Action> commands_ ABSL_GUARDED_BY(mutex_);  // from the fronts
  std::deque<Action> news_ ABSL_GUARDED_BY(mutex_);       // from the workers
  EngineStats stats_ ABSL_GUARDED_BY(mutex_);
  uint64_t submitted_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t ended_ ABSL_GUARDED_BY(mutex_) = 0;
  int device_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time accept_until_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();  // for ever, while a group lives
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  // The loop's own.
  Scheduler scheduler_;
  uint64_t added_ = 0;
  int epoch_ = 0;
  std::thread thread_;  // last, since it starts at once
};

void RequestHandle::Cancel() const {
  const auto loop = loop_.lock();
  if (loop == nullptr) return;
  loop->Post([id = id_](Scheduler& scheduler) {
    scheduler.Abort(id, absl::CancelledError("the request was cancelled"));
  });
}

void RequestHandle::EndChoice(int choice) const {
  const auto loop = loop_.lock();
  if (loop == nullptr) return;
  loop->Post([id = id_, choice](Scheduler& scheduler) { scheduler.EndChoice(id, choice); });
}

void RequestHandle::SetPaused(bool paused) const {
  const auto loop = loop_.lock();
  if (loop == nullptr) return;
  loop->Post([id = id_, paused](Scheduler& scheduler) { scheduler.SetPaused(id, paused, absl::Now()); });
}

Engine::Engine(const EngineOptions& options, WorkerGroup& workers)
    : loop_(std::make_shared<EngineLoop>(options, workers)) {}

Engine::~Engine() { loop_->Stop(); }

GroupListener& Engine::listener() { return *loop_; }

absl::StatusOr<RequestHandle> Engine::Submit(EngineRequest request, std::shared_ptr<RequestSink> sink) {
  RequestHandle handle;
  handle.loop_ = loop_;
  ABSL_ASSIGN_OR_RETURN(handle.id_, loop_->Submit(std::move(request), std::move(sink)));
  return handle;
}

EngineStats Engine::Stats() const { return loop_->Stats(); }

void Engine::Drain(absl::Duration grace) { loop_->Drain(grace); }

}  // namespace mekong::coordinator
