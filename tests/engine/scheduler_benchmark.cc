// The scheduler's CPU time for a step of 256 running requests, against the size of a full cache. Requests
// keep ending and arriving, so it includes admission, cache lookups and eviction.
#include <algorithm>
#include <ctime>
#include <deque>
#include <random>

#include "absl/strings/str_format.h"
#include "coordinator/engine/scheduler.h"

namespace mekong::coordinator {
namespace {

constexpr int kRunning = 256;
constexpr int kPromptTokens = 2048;  // of which all share the first quarter
constexpr int kMeasuredSteps = 4000;

double CpuMicroseconds() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1e6 + time.tv_nsec * 1e-3;
}

class Load : public RequestSink {
 public:
  explicit Load(int pages)
      : scheduler_({.limits = DefaultLimits({.gpu = true, .max_model_len = 8192, .token_count = 248077}),
                    .pages_per_state = 16}) {
    wire::PoolSize pool;
    pool.set_device_pages(pages);
    scheduler_.OnGroupFormed(pool);
  }

  void OnPromptLogprobs(std::vector<wire::TokenLogprob> /*logprobs*/) override {}
  void OnDelta(const ChoiceDelta& /*delta*/) override {}
  void OnEnd(const absl::Status& /*status*/, const Usage& /*usage*/) override { --open_; }

  // Returns the microseconds spent in the scheduler.
  double Step(int max_tokens) {
    std::vector<EngineRequest> arrivals(kRunning - std::exchange(open_, kRunning));
    for (EngineRequest& request : arrivals) {
      request = {.prompt = std::vector<int32_t>(kPromptTokens),
                 .max_tokens = static_cast<int>(1 + random_() % max_tokens)};
      request.prompt[kPromptTokens / 4] = random_() >> 1;
    }
    const std::optional<wire::StepResult> result = Answer();
    const double start = CpuMicroseconds();
    for (EngineRequest& request : arrivals)
      scheduler_.Add(++last_id_, std::move(request), {this, [](Load*) {}});
    if (result) scheduler_.OnStepResult(*result);
    while (std::optional<wire::Step> step = scheduler_.NextStep()) in_flight_.push_back(*std::move(step));
    return CpuMicroseconds() - start;
  }

  EngineStats Stats() const { return scheduler_.Stats(); }

 private:
  std::optional<wire::StepResult> Answer() {
    if (in_flight_.empty()) return std::nullopt;
    const wire::Step& step = in_flight_.front();
    wire::StepResult result;
    result.set_id(step.id());
    result.set_prefill_seconds(0.001);
    const auto output = [&](int slot, bool draws) {
      result.add_outputs()->set_slot(slot);
      if (draws) result.mutable_outputs()->rbegin()->add_tokens(1);
    };
    for (const int slot : step.decode()) output(slot, true);
    for (const wire::Chunk& chunk : step.prefill()) output(chunk.slot(), chunk.end() == kPromptTokens);
    in_flight_.pop_front();
    return result;
  }

  Scheduler scheduler_;
  std::deque<wire::Step> in_flight_;
  std::mt19937 random_;
  uint64_t last_id_ = 0;
  int open_ = 0;
};

void Measure(int pages) {
  Load load(pages);
  while (load.Stats().cached_pages + load.Stats().used_pages < pages - 64) load.Step(/*max_tokens=*/1);
  std::vector<double> times(kMeasuredSteps);
  for (int pass = 0; pass < 2; ++pass) {  // the first reaches a steady state
    for (double& time : times) time = load.Step(/*max_tokens=*/1024);
  }
  double sum = 0;
  for (const double time : times) sum += time;
  std::ranges::sort(times);
  absl::PrintF("%10d %12d %8d %8.1f %8.1f %8.1f\n", pages, load.Stats().cached_pages,
               load.Stats().running_sequences, sum / kMeasuredSteps, times[kMeasuredSteps / 2],
               times[kMeasuredSteps * 99 / 100]);
}

}  // namespace
}  // namespace mekong::coordinator

int main() {
  absl::PrintF("%10s %12s %8s %8s %8s %8s\n", "pool pages", "cached pages", "running", "mean us", "p50 us",
               "p99 us");
  for (const int pages : {16'000, 100'000, 1'000'000}) mekong::coordinator::Measure(pages);
}
