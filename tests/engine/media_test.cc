// How the vision tower's work is spread over steps.
#include <vector>

#include "gtest/gtest.h"
#include "tests/engine/simulation.h"

namespace mekong::coordinator {
namespace {

constexpr int kLarge = 4000;  // tokens, which take the fake tower over three seconds

EngineRequest AskAbout(int tokens, char level, int text_seed = 1) {
  EngineRequest request = Ask(Text(text_seed, tokens + 30), 3);
  AddMedium(request, 10, tokens, level);
  return request;
}

void RunIntoEncoding(Simulation& sim) {
  for (const int before = sim.later_slices; sim.later_slices == before;) ASSERT_TRUE(sim.Step());
}

TEST(Media, PixelsAreSpreadOverStepsAndSentOnlyWhereTheCacheEnds) {
  constexpr int kMedia = 10, kBytes = 6 << 20;
  EngineRequest request = Ask(Text(1, 64 * kMedia + 40), 3);
  for (int i = 0; i < kMedia; ++i) AddMedium(request, 64 * i + 10, 40, 'a' + i, kBytes);
  Simulation sim;
  for (int round = 0; round < 2; ++round) {
    const StreamPtr stream = sim.Submit(request);
    while (sim.Step()) EXPECT_LT(sim.last_step.ByteSizeLong(), 4 * kBytes);
    EXPECT_EQ(sim.begun_media, kMedia);
    EXPECT_TRUE(stream->EqualsAlone());
  }
}

TEST(Media, TheTowerAndChunksShareTheStallThatStreamsAllow) {
  Simulation sim;
  const StreamPtr running = sim.Submit(Ask(Text(2, 10), 5000));
  sim.Steps(3);
  const StreamPtr image = sim.Submit(AskAbout(kLarge, 'a'));
  const StreamPtr text = sim.Submit(Ask(Text(3, 900), 3));
  while (!image->status) {
    ASSERT_TRUE(sim.Step());
    EXPECT_GT(sim.last_step.decode_size(), 0);
    EXPECT_LT(sim.last_result.encode_seconds() + sim.last_result.prefill_seconds(), 0.11);
  }
  EXPECT_GT(sim.later_slices, 30);
  EXPECT_LT(sim.later_slices, 60);
  EXPECT_TRUE(image->EqualsAlone() && text->EqualsAlone() && !running->status);
}

TEST(Media, AloneItTakesFewSlicesOfAboutASecond) {
  Simulation sim;
  const StreamPtr image = sim.Submit(AskAbout(kLarge, 'a'));
  while (sim.Step()) EXPECT_LT(sim.last_result.encode_seconds(), 1);
  EXPECT_LT(sim.later_slices, 10);
  EXPECT_TRUE(image->EqualsAlone());
}

TEST(Media, SmallOnesShareAStepAndCachedOnesCostNothing) {
  Simulation sim;
  sim.Serve(AskAbout(kLarge, 'a'));
  std::vector<StreamPtr> streams = {sim.Submit(AskAbout(kLarge, 'a', /*text_seed=*/2))};
  sim.RunUntilIdle();
  EXPECT_EQ(sim.begun_media, 1);
  for (int i = 0; i < 6; ++i) streams.push_back(sim.Submit(AskAbout(20, 'b' + i)));
  sim.Step();
  EXPECT_EQ(sim.last_step.encodings_size(), 6);
  EXPECT_EQ(sim.last_step.prefill_size(), 6);
  sim.RunUntilIdle();
  for (const StreamPtr& stream : streams) EXPECT_TRUE(stream->EqualsAlone());
}

TEST(Media, TextAndUrgentImagesPassAnEncodingAndOtherImagesWait) {
  Simulation sim;
  sim.behavior.encode_seconds = [](double work) { return 1e-5 * work; };
  const StreamPtr large = sim.Submit(AskAbout(kLarge, 'a'));
  RunIntoEncoding(sim);
  const StreamPtr small = sim.Submit(AskAbout(20, 'b'));
  sim.Steps(3);
  EXPECT_TRUE(sim.Serve(Ask(Text(2, 200), 3))->EqualsAlone());
  EngineRequest urgent = AskAbout(20, 'c');
  urgent.priority = -1;
  EXPECT_TRUE(sim.Serve(urgent)->EqualsAlone());
  EXPECT_FALSE(large->status || small->status);
  sim.RunUntilIdle();
  EXPECT_TRUE(large->EqualsAlone() && small->EqualsAlone());
}

TEST(Media, ACancelledEncodingStopsAndALostOneStartsAgain) {
  Simulation sim;
  const StreamPtr cancelled = sim.Submit(AskAbout(kLarge, 'a'));
  RunIntoEncoding(sim);
  sim.scheduler.Abort(cancelled->id, absl::CancelledError());
  sim.Step();
  EXPECT_FALSE(sim.Step());

  const StreamPtr lost = sim.Submit(AskAbout(kLarge, 'b'));
  RunIntoEncoding(sim);
  sim.Lose();
  sim.Form(Pool(500));
  sim.RunUntilIdle();
  EXPECT_EQ(sim.begun_media, 3);
  EXPECT_TRUE(lost->EqualsAlone());
}

TEST(Media, OneThatKillsWorkersFailsAlone) {
  Simulation sim;
  sim.behavior.tower_kills = true;
  const StreamPtr bystander = sim.Submit(Ask(Text(2, 10), 50));
  EXPECT_TRUE(absl::IsInternal(*sim.Serve(AskAbout(kLarge, 'a'))->status));
  sim.RunUntilIdle();
  EXPECT_TRUE(bystander->EqualsAlone());
}

}  // namespace
}  // namespace mekong::coordinator
