// The thread around the scheduler.
#include "coordinator/engine/engine.h"

#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "gtest/gtest.h"
#include "tests/engine/simulation.h"

namespace mekong::coordinator {
namespace {

struct AwaitedStream : Stream {
  explicit AwaitedStream(const EngineRequest& request) : Stream(request, true) {}

  void OnDelta(const ChoiceDelta& delta) override {
    Stream::OnDelta(delta);
    if (!started.HasBeenNotified()) started.Notify();
    if (on_delta) on_delta();
  }
  void OnEnd(const absl::Status& end_status, const Usage& end_usage) override {
    Stream::OnEnd(end_status, end_usage);
    ended.Notify();
  }
  const absl::Status& Await() {
    ended.WaitForNotification();
    return *status;
  }

  std::function<void()> on_delta;
  absl::Notification started, ended;
  RequestHandle handle;
};

// Runs each step as it is sent.
class EngineTest : public testing::Test, public WorkerGroup {
 protected:
  EngineTest() {
    options_.max_open_requests = 200;
    options_.recovery_timeout = absl::Hours(1);
    engine_.emplace(options_, *this);
  }

  void Send(int epoch, wire::Step step) override {
    absl::MutexLock lock(mutex_);
    if (worker_ && epoch == epoch_) listener_->OnStepResult(*worker_->Run(step));
  }
  void Form() {
    absl::MutexLock lock(mutex_);
    listener_ = &engine_->listener();
    worker_.emplace(options_, Pool(600), behavior_);
    listener_->OnGroupFormed(++epoch_, Pool(600));
  }
  void Lose() {
    absl::MutexLock lock(mutex_);
    worker_.reset();
    listener_->OnGroupLost(absl::UnavailableError("lost"));
  }

  std::shared_ptr<AwaitedStream> Submit(const EngineRequest& request) {
    auto stream = std::make_shared<AwaitedStream>(request);
    stream->handle = engine_->Submit(request, stream).value();
    return stream;
  }
  absl::Status Refusal(const EngineRequest& request) { return engine_->Submit(request, nullptr).status(); }

  EngineOptions options_ = FakeOptions();
  const FakeBehavior behavior_;
  absl::Mutex mutex_;
  std::optional<FakeWorker> worker_;
  GroupListener* listener_ = nullptr;
  int epoch_ = 0;
  std::optional<Engine> engine_;
};

TEST_F(EngineTest, ServesManyThreadsAcrossALoss) {
  Form();
  std::vector<std::jthread> clients(8);
  for (int client = 0; client < 8; ++client) {
    clients[client] = std::jthread([&, client] {
      for (int i = 0; i < 20; ++i) {
        const auto stream = Submit(Ask(Text(i, 100 + client), 40, client));
        if (client == 0 && i % 5 == 0) {
          stream->started.WaitForNotification();
          Lose();
          Form();
        }
        EXPECT_TRUE(stream->Await().ok());
        EXPECT_TRUE(stream->EqualsAlone());
      }
    });
  }
  clients.clear();
  engine_->Drain(absl::Hours(1));
  EXPECT_EQ(engine_->Stats().generated_tokens, 8 * 20 * 40);
  EXPECT_EQ(engine_->Stats().recoveries, 4);
  EXPECT_EQ(engine_->Stats().used_pages, 0);
}

TEST_F(EngineTest, RefusesWithTheRightCodes) {
  EXPECT_TRUE(absl::IsUnavailable(Refusal(Ask({1}, 1))));
  Form();
  EXPECT_TRUE(engine_->Stats().ready);
  EXPECT_TRUE(absl::IsInvalidArgument(Refusal(Ask(Text(0, 40000), 1))));
  Lose();
  EXPECT_FALSE(engine_->Stats().ready);
  std::shared_ptr<AwaitedStream> last;
  for (int i = 0; i < 200; ++i) last = Submit(Ask({1}, 1));
  EXPECT_EQ(engine_->Stats().waiting_requests, 200);
  EXPECT_TRUE(absl::IsResourceExhausted(Refusal(Ask({1}, 1))));
  engine_->Drain(absl::ZeroDuration());
  EXPECT_TRUE(absl::IsUnavailable(last->Await()));
  EXPECT_TRUE(absl::IsUnavailable(Refusal(Ask({1}, 1))));
}

TEST_F(EngineTest, AChoiceEndedFromItsSinkGetsNoMore) {
  Form();
  Lose();  // holds the request until the sink has its handle
  const auto stream = Submit(Ask({1}, 1000));
  stream->on_delta = [&] { stream->handle.EndChoice(0); };
  Form();
  EXPECT_TRUE(stream->Await().ok());
  EXPECT_EQ(stream->replies[0].size(), 1);
}

TEST_F(EngineTest, CancelsDeadlinesAndShutdownNeedNoWorkers) {
  Form();
  Lose();
  EngineRequest request = Ask({1}, 1);
  const auto cancelled = Submit(request);
  const auto left_open = Submit(request);
  request.deadline = absl::Now() + absl::Milliseconds(10);
  EXPECT_TRUE(absl::IsDeadlineExceeded(Submit(request)->Await()));
  cancelled->handle.Cancel();
  EXPECT_TRUE(absl::IsCancelled(cancelled->Await()));
  engine_.reset();
  EXPECT_TRUE(absl::IsUnavailable(left_open->Await()));
  left_open->handle.Cancel();
}

}  // namespace
}  // namespace mekong::coordinator
