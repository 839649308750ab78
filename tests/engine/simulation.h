// A scheduler and a fake worker, stepped by hand.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "coordinator/engine/scheduler.h"
#include "tests/engine/fake_worker.h"

namespace mekong::coordinator {

using Tokens = std::vector<int32_t>;

// `length` random tokens, the same for the same seed.
Tokens Text(int seed, int length);
Tokens operator+(Tokens a, const Tokens& b);
EngineRequest Ask(Tokens prompt, int max_tokens, uint64_t seed = 0);
// The prompt's tokens stay as they are, so only the medium tells it from the same prompt with another.
void AddMedium(EngineRequest& request, int position, int tokens, char level, int bytes = 1);
EngineOptions FakeOptions(int slots = 8, int pages_per_state = 3);
wire::PoolSize Pool(int device_pages, int host_pages = 0);

// Records a stream, and dies if it breaks the sink's contract.
struct Stream : RequestSink {
  Stream(EngineRequest request, bool recurrent);

  void OnPromptLogprobs(std::vector<wire::TokenLogprob> logprobs) override;
  void OnDelta(const ChoiceDelta& delta) override;
  void OnEnd(const absl::Status& end_status, const Usage& end_usage) override;

  // It ended well, with the tokens that it would have got alone.
  bool EqualsAlone() const;
  int Recomputed() const { return usage.prompt_tokens - usage.cached_tokens; }

  uint64_t id = 0;
  const EngineRequest request;
  const bool recurrent;
  std::vector<Tokens> replies;
  std::vector<std::optional<FinishReason>> finishes;
  bool has_prompt_logprobs = false;
  std::optional<absl::Status> status;
  Usage usage;
};

using StreamPtr = std::shared_ptr<Stream>;

class Simulation {
 public:
  explicit Simulation(const EngineOptions& options = FakeOptions(), const wire::PoolSize& pool = Pool(500));

  StreamPtr Submit(EngineRequest request);
  // Runs until the request has ended.
  StreamPtr Serve(EngineRequest request);
  // Fills the pipeline and runs its oldest step. False if there was none. A killed worker is replaced.
  bool Step();
  void Steps(int count);
  void RunUntilIdle();
  void Lose();
  void Form(const wire::PoolSize& pool);

  EngineStats stats() const { return scheduler.Stats(); }

  const EngineOptions options;
  Scheduler scheduler;
  FakeBehavior behavior;
  absl::Time now = absl::UnixEpoch();
  bool check_invariants = true;
  std::deque<wire::Step> in_flight;
  wire::Step last_step;
  wire::StepResult last_result;
  int64_t prefilled_rows = 0;
  int begun_media = 0;
  int later_slices = 0;
  int deaths = 0;

 private:
  wire::PoolSize pool_;
  std::optional<FakeWorker> worker_;
  uint64_t last_id_ = 0;
};

}  // namespace mekong::coordinator
