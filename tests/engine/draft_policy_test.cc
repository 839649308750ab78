#include "coordinator/engine/draft_policy.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <random>

#include "gtest/gtest.h"

namespace mekong::coordinator {
namespace {

struct Machine {
  int batch;
  double acceptance;
  double draft_cost;     // in plain steps
  double noise = 0.025;  // the mean share by which other work lengthens a step

  double Speedup(int drafts) const {
    double tokens = 0;
    for (int draft = 0; draft <= drafts; ++draft) tokens += std::pow(acceptance, draft);
    return tokens / (1 + draft_cost * drafts);
  }
  double BestSpeedup() const {
    return std::max({Speedup(0), Speedup(1), Speedup(2), Speedup(3), Speedup(5)});
  }
};

// The policy's speed as a share of the best fixed depth's. Its results come a step late, with noise and
// interruptions, while steps grow three times as slow.
double Efficiency(DraftDepth& policy, const Machine& machine, int steps) {
  std::mt19937 random(1);
  std::uniform_real_distribution<double> unit;
  std::deque<DraftTally> in_flight;
  double plain_steps = 0;
  double seconds = 0;
  for (int step = 0; step < steps; ++step) {
    DraftTally tally = {.batch = machine.batch, .drafts = policy.Choose(machine.batch, kMaxDrafts)};
    for (int row = 0; row < machine.batch; ++row) {
      int accepted = 0;
      while (accepted < tally.drafts && unit(random) < machine.acceptance) ++accepted;
      ++tally.rows_by_accepted[accepted];
    }
    const double cost = 1 + machine.draft_cost * tally.drafts;
    tally.seconds = cost * (1 + 2.0 * step / steps) * (1 - machine.noise * std::log1p(-unit(random))) *
                    (unit(random) < 0.02 ? 3 : 1);
    seconds += cost;
    plain_steps += machine.Speedup(tally.drafts) * cost;
    in_flight.push_back(tally);
    if (in_flight.size() < 2) continue;
    policy.Observe(in_flight.front());
    in_flight.pop_front();
  }
  return plain_steps / seconds / machine.BestSpeedup();
}

TEST(DraftDepth, ComesCloseToTheBestFixedDepthAndHardlyEverLoses) {
  for (const int batch : {1, 4, 32}) {
    for (const double acceptance : {0.0, 0.3, 0.6, 0.8, 0.95}) {
      for (const double draft_cost : {0.05, 0.15, 0.5, 1.1}) {
        const Machine machine = {batch, acceptance, draft_cost};
        DraftDepth policy;
        const double efficiency = Efficiency(policy, machine, 2000);
        EXPECT_GT(efficiency, 0.93) << batch << " " << acceptance << " " << draft_cost;
        EXPECT_GT(efficiency * machine.BestSpeedup(), 0.97)
            << batch << " " << acceptance << " " << draft_cost;
      }
    }
  }
}

TEST(DraftDepth, IsNotMisledByABusyMachine) {
  for (const Machine& machine : {Machine{32, 0.7, 1.1, /*noise=*/1}, Machine{1, 0.8, 0.1, /*noise=*/1}}) {
    DraftDepth policy;
    EXPECT_GT(Efficiency(policy, machine, 10000), 0.93) << machine.batch;
  }
}

TEST(DraftDepth, FollowsChangesOfTextAndLoad) {
  DraftDepth policy;
  for (const Machine& machine : {Machine{1, 0, 0.1}, Machine{1, 0.9, 0.1}, Machine{32, 0.7, 1},
                                 Machine{1, 0.9, 0.1}, Machine{1, 0, 0.1}}) {
    EXPECT_GT(Efficiency(policy, machine, 1000), 0.9) << machine.batch << " " << machine.acceptance;
  }
}

TEST(DraftVocabulary, FollowsTheIdsThatAreGenerated) {
  DraftVocabulary vocabulary(248077);
  const auto size_after = [&](int32_t token, int share_in_100) {
    for (int i = 0; i < 3000; ++i) vocabulary.Observe(i % 100 < share_in_100 ? token : 500);
    return vocabulary.size();
  };
  EXPECT_EQ(size_after(248046, 2), 32768);
  EXPECT_EQ(size_after(50000, 20), 65536);
  EXPECT_EQ(size_after(100000, 80), 131072);
  EXPECT_EQ(size_after(200000, 80), 0);
  EXPECT_EQ(size_after(500, 0), 32768);
  EXPECT_EQ(DraftVocabulary(4096).size(), 0);
}

}  // namespace
}  // namespace mekong::coordinator
