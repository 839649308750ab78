// Random servers under random loads. The simulation checks the scheduler's invariants at every step, the
// fake worker the protocol, and each stream the sink's contract.
#include <algorithm>
#include <array>
#include <random>
#include <set>

#include "gtest/gtest.h"
#include "tests/engine/simulation.h"

namespace mekong::coordinator {
namespace {

constexpr int kLongestSequence = 760;
constexpr int kLargestMedium = 150;
constexpr uint64_t kNanSeed = 13;

class Scenario {
 public:
  explicit Scenario(int seed) : random_(seed), options_(RandomOptions()), sim_(options_, RandomPool()) {
    sim_.behavior.acceptance = Below(11) / 10.0;
    sim_.behavior.prefill_seconds = [this](int rows) { return rows * 0.0001 * (1 + Below(20)); };
    sim_.behavior.encode_seconds = [this, pace = 1e-7 * (1 + Below(30))](double work) {
      return work * pace * (1 + Below(3));
    };
    sim_.behavior.turns_nan = [](uint64_t seed, int position) { return seed == kNanSeed && position >= 640; };
  }

  int later_slices() const { return sim_.later_slices; }

  EngineStats Run() {
    const int arrival_odds = 2 + Below(8);
    for (int step = 0; step < 250; ++step) {
      if (OneIn(arrival_odds)) Submit();
      if (!streams_.empty() && OneIn(8))
        Disturb(*streams_[streams_.size() - 1 - Below(std::min<int>(8, streams_.size()))]);
      if (OneIn(100)) {
        sim_.Lose();
        if (OneIn(2)) Submit();
        sim_.Form(RandomPool());
      }
      if (!OneIn(4)) sim_.Step();
    }
    for (const StreamPtr& stream : streams_) sim_.scheduler.SetPaused(stream->id, false, sim_.now);
    sim_.RunUntilIdle();
    for (const StreamPtr& stream : streams_) Check(*stream);
    const EngineStats stats = sim_.stats();
    EXPECT_EQ(stats.used_pages + stats.running_sequences + stats.running_requests + stats.waiting_requests,
              0);
    EXPECT_TRUE(options_.prefix_cache ||
                stats.cached_pages + stats.cached_host_pages + stats.cached_prompt_tokens == 0);
    return stats;
  }

 private:
  int Below(int bound) { return random_() % bound; }
  bool OneIn(int odds) { return Below(odds) == 0; }

  EngineOptions RandomOptions() {
    EngineOptions options = FakeOptions(1 + Below(10), Below(5));
    options.limits.set_max_model_len(kLongestSequence);
    options.limits.set_max_prefill_rows(64 * (1 + Below(8)));
    options.limits.set_max_decode_rows(options.limits.slots() + Below(100));
    options.ranks = 1 + Below(3);
    options.vision.set_max_tokens(kLargestMedium);
    options.prefix_cache = !OneIn(6);
    if (OneIn(2)) options.speculate = Below(6);
    return options;
  }

  wire::PoolSize RandomPool() {
    const int least = PagesFor(kLongestSequence + 12) + options_.pages_per_state;
    return Pool(least + Below(OneIn(2) ? 8 : 80), OneIn(2) ? 0 : Below(OneIn(2) ? 8 : 80));
  }

  // Prompts come from a small tree, so that they share prefixes of all lengths.
  void Submit() {
    Tokens prompt = Text(Below(2), 150) + Text(Below(2), 200) + Text(Below(3), 290);
    prompt.resize(std::clamp(OneIn(2) ? 1 + Below(640) : 64 * Below(11) + Below(3) - 1, 1, 640));
    EngineRequest request = Ask(prompt, OneIn(10) ? Below(2) : Below(120), Below(20));
    if (OneIn(2)) AddMedia(request);
    if (OneIn(4)) request.choices = 1 + Below(6);
    if (OneIn(4)) request.priority = Below(3) - 1;
    if (OneIn(8)) request.cache_salt = "other";
    if (OneIn(10)) request.deadline = sim_.now + absl::Milliseconds(Below(3000));
    if (OneIn(8)) request.sampling.set_prompt_logprobs(0);
    if (OneIn(2)) request.sampling.set_logprobs(0);
    for (int stops = Below(20); stops > 0; --stops)
      request.sampling.add_stop_token_ids(Below(kFakeVocabulary));
    for (int hints = Below(9); hints > 0; --hints) request.fork_hints.push_back(Below(prompt.size() + 1));
    streams_.push_back(sim_.Submit(request));
  }

  // Some lie side by side, so that one page needs several.
  void AddMedia(EngineRequest& request) {
    constexpr std::array kSizes = {1, 20, 70, kLargestMedium};
    for (int position = OneIn(2) ? 100 : 256;;) {
      const int tokens = kSizes[Below(kSizes.size())];
      if (position + tokens > request.prompt.size()) return;
      AddMedium(request, position, tokens, 'a' + Below(3));
      position += tokens + (OneIn(2) ? 0 : 86);
    }
  }

  void Disturb(const Stream& stream) {
    if (OneIn(2)) return sim_.scheduler.SetPaused(stream.id, OneIn(2), sim_.now);
    if (OneIn(2)) return sim_.scheduler.Abort(stream.id, absl::CancelledError());
    const int choice = Below(stream.request.choices);
    if (stream.replies[choice].empty()) return;
    ended_choices_.emplace(stream.id, choice);
    sim_.scheduler.EndChoice(stream.id, choice);
  }

  void Check(const Stream& stream) {
    ASSERT_TRUE(stream.status) << "request " << stream.id << " never ended";
    const bool may_turn_nan = stream.request.sampling.seed() == kNanSeed;
    EXPECT_TRUE(may_turn_nan || !absl::IsInternal(*stream.status)) << *stream.status;
    for (int choice = 0; choice < stream.request.choices; ++choice) {
      Tokens expected = ReplyAlone(stream.request, choice, stream.recurrent);
      const bool cut_short = !stream.status->ok() || ended_choices_.contains({stream.id, choice});
      if (cut_short) expected.resize(std::min(expected.size(), stream.replies[choice].size()));
      EXPECT_EQ(stream.replies[choice], expected) << "request " << stream.id;
      EXPECT_TRUE(cut_short || stream.finishes[choice]);
    }
  }

  std::mt19937 random_;
  const EngineOptions options_;
  Simulation sim_;
  std::vector<StreamPtr> streams_;
  std::set<std::pair<uint64_t, int>> ended_choices_;
};

// --gtest_shuffle --gtest_repeat=N goes on to other seeds.
TEST(Property, EveryStreamEqualsAloneWhateverElseHappens) {
  constexpr int kScenarios = 200;
  const int first =
      GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() * kScenarios : 0;
  EngineStats total;
  int later_slices = 0;
  for (int seed = first; seed < first + kScenarios && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Scenario scenario(seed);
    const EngineStats stats = scenario.Run();
    later_slices += scenario.later_slices();
    total.preemptions += stats.preemptions;
    total.recoveries += stats.recoveries;
    total.cached_prompt_tokens += stats.cached_prompt_tokens;
    total.cached_host_pages += stats.cached_host_pages;
    total.accepted_draft_tokens += stats.accepted_draft_tokens;
  }
  EXPECT_GT(std::min<int64_t>({total.preemptions, total.recoveries, total.cached_prompt_tokens,
                               total.cached_host_pages, total.accepted_draft_tokens, later_slices}),
            kScenarios);
}

}  // namespace
}  // namespace mekong::coordinator
