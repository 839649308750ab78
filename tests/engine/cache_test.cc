#include <algorithm>
#include <random>

#include "gtest/gtest.h"
#include "tests/engine/simulation.h"

namespace mekong::coordinator {
namespace {

int CommonLength(const Tokens& a, const Tokens& b) { return std::ranges::mismatch(a, b).in1 - a.begin(); }

// Prompts as the family's templates render them: a reply's opening and reasoning are kept only until the
// next question.
class Chat {
 public:
  Chat(Tokens system, int seed, bool hints = true)
      : system_length_(system.size()), settled_(std::move(system)), random_(seed), hints_(hints) {}

  EngineRequest Question(int length) {
    if (asked_) settled_ = settled_ + without_reasoning_ + Words(40);
    asked_ = true;
    settled_ = settled_ + Words(length);
    with_reasoning_.clear();
    without_reasoning_.clear();
    return Prompt();
  }

  EngineRequest ToolResult(int length) {
    const Tokens call_and_result = Words(length);
    with_reasoning_ = with_reasoning_ + Opening() + Words(90) + call_and_result;
    without_reasoning_ = without_reasoning_ + call_and_result;
    return Prompt();
  }

 private:
  static Tokens Opening() { return Tokens(4, kFakeVocabulary); }
  Tokens Words(int length) { return Text(random_(), length); }

  EngineRequest Prompt() const {
    EngineRequest request = Ask(settled_ + with_reasoning_ + Opening(), 3);
    const int settled = settled_.size(), length = request.prompt.size();
    if (hints_) request.fork_hints = {system_length_, settled, length - 4};
    return request;
  }

  int system_length_;
  Tokens settled_, with_reasoning_, without_reasoning_;
  std::mt19937 random_;
  bool hints_;
  bool asked_ = false;
};

// Serves a chat's next prompt, and tells whether it kept to the bound.
bool ServeWithinBound(Simulation& sim, const EngineRequest& request, Tokens& previous) {
  const StreamPtr stream = sim.Serve(request);
  EXPECT_TRUE(stream->EqualsAlone());
  const int common = CommonLength(request.prompt, std::exchange(previous, request.prompt));
  return stream->usage.cached_tokens >= common - 128;
}

TEST(Cache, FollowsASharedPrefixOfAnyLengthOnceTheForkIsSeen) {
  for (int shared = 50; shared <= 3000; shared += 59) {
    Simulation sim;
    const auto serve = [&](int seed) { return sim.Serve(Ask(Text(0, shared) + Text(seed, 200), 2)); };
    serve(1);
    serve(2);
    const StreamPtr third = serve(3);
    EXPECT_EQ(third->usage.cached_tokens, shared / 64 * 64);
    EXPECT_TRUE(third->EqualsAlone());
  }
}

TEST(Cache, AnAttentionOnlyModelHitsAtAnyPage) {
  Simulation sim(FakeOptions(8, /*pages_per_state=*/0));
  sim.Serve(Ask(Text(0, 1000), 2));
  for (const int shared : {63, 64, 200, 999}) {
    const StreamPtr stream = sim.Serve(Ask(Text(0, shared) + Text(shared, 5), 2));
    EXPECT_EQ(stream->usage.cached_tokens, shared / 64 * 64);
    EXPECT_TRUE(stream->EqualsAlone());
  }
}

TEST(Cache, ANewChatHitsAKnownSystemPrompt) {
  Simulation sim;
  sim.Serve(Chat(Text(0, 1234), 1).Question(300));
  EXPECT_EQ(sim.Serve(Chat(Text(0, 1234), 2).Question(300))->usage.cached_tokens, 1216);
}

TEST(Cache, EveryTurnKeepsToTheBoundAlsoAroundToolLoops) {
  Simulation sim(FakeOptions(), Pool(400));
  Chat chat(Text(0, 500), 1);
  Tokens previous;
  for (int turn = 0; turn < 20; ++turn) {
    EXPECT_TRUE(ServeWithinBound(sim, chat.Question(20 + 7 * turn), previous)) << turn;
    for (int call = 0; call < turn % 5; ++call)
      EXPECT_TRUE(ServeWithinBound(sim, chat.ToolResult(100), previous)) << turn;
  }
}

TEST(Cache, AClientThatRendersItsOwnTemplateKeepsToTheBound) {
  Simulation sim;
  Chat chat(Text(0, 100), 1, /*hints=*/false);
  Tokens previous;
  for (int turn = 0; turn < 64; ++turn)
    EXPECT_TRUE(ServeWithinBound(sim, chat.Question(25), previous)) << turn;
}

TEST(Cache, EditingOrRegeneratingTheLastTurnRecomputesAboutOneTurn) {
  Simulation sim;
  Chat chat(Text(0, 500), 1);
  for (int turn = 0; turn < 8; ++turn) sim.Serve(chat.Question(200));
  EngineRequest last = chat.Question(200);
  sim.Serve(last);
  EXPECT_LE(sim.Serve(last)->Recomputed(), 64);
  ++last.prompt[last.prompt.size() - 200];
  EXPECT_LE(sim.Serve(last)->Recomputed(), 244 + 64);
}

TEST(Cache, AnEditDeepInALongPromptResumesFromAnInterval) {
  Simulation sim;
  sim.Serve(Ask(Text(0, 10000), 1));
  EXPECT_EQ(sim.Serve(Ask(Text(0, 7000) + Text(1, 3000), 1))->usage.cached_tokens, 6144);
}

// At the end the chats' KV and newest states fill 80% of the room; all their old states would need 250%.
TEST(Cache, LiveChatsOutlastTheirOldStatesInASmallPool) {
  for (const wire::PoolSize& pool : {Pool(440), Pool(80, 420)}) {
    Simulation sim(FakeOptions(8, /*pages_per_state=*/10), pool);
    sim.check_invariants = false;
    std::vector<Chat> chats;
    chats.reserve(12);
    for (int seed = 0; seed < 12; ++seed) chats.emplace_back(Text(100, 300), seed);
    std::vector<Tokens> previous(chats.size());
    for (int turn = 0; turn < 10; ++turn) {
      int hits = 0;
      for (int i = 0; i < chats.size(); ++i)
        hits += ServeWithinBound(sim, chats[i].Question(77), previous[i]);
      EXPECT_EQ(hits, chats.size()) << "turn " << turn << " with " << pool.host_pages() << " host pages";
    }
  }
}

TEST(Cache, ALongPromptOutlastsNewerOnesThatSaveLittle) {
  Simulation sim(FakeOptions(8, /*pages_per_state=*/20), Pool(200));
  sim.Serve(Ask(Text(0, 3000), 1));
  for (int seed = 1; seed <= 20; ++seed) sim.Serve(Ask(Text(seed, 120), 1));
  EXPECT_LE(sim.Serve(Ask(Text(0, 3000), 1))->Recomputed(), 128);
  for (int seed = 21; seed <= 200; ++seed) sim.Serve(Ask(Text(seed, 120), 1));
  EXPECT_EQ(sim.Serve(Ask(Text(0, 3000), 1))->usage.cached_tokens, 0);  // but not for ever
}

TEST(Cache, ColdEntriesMoveToTheHostAndComeBack) {
  Simulation sim(FakeOptions(), Pool(25, 200));
  for (int seed = 0; seed < 8; ++seed) sim.Serve(Ask(Text(seed, 1000), 2));
  EXPECT_GT(sim.stats().cached_host_pages, 100);
  for (int seed = 0; seed < 8; ++seed) {
    const StreamPtr stream = sim.Serve(Ask(Text(seed, 1000), 2));
    EXPECT_EQ(stream->usage.cached_tokens, 960);
    EXPECT_TRUE(stream->EqualsAlone());
  }
}

TEST(Cache, AHitNeedsNoRoomForASecondState) {
  Simulation sim(FakeOptions(8, /*pages_per_state=*/10), Pool(30));
  sim.Serve(Ask(Text(0, 300), 1));
  const StreamPtr stream = sim.Serve(Ask(Text(0, 1260), 2));
  EXPECT_EQ(stream->usage.cached_tokens, 256);
  EXPECT_TRUE(stream->EqualsAlone());
}

TEST(Cache, WarmEqualsAloneAroundPageEndsWithAndWithoutDrafts) {
  for (const int drafts : {0, 3}) {
    EngineOptions options = FakeOptions();
    options.speculate = drafts;
    Simulation sim(options);
    for (const int length : {63, 64, 65, 127, 128, 129, 639, 640, 641}) {
      EXPECT_TRUE(sim.Serve(Ask(Text(length, length), 70))->EqualsAlone());
      EXPECT_TRUE(sim.Serve(Ask(Text(length, length) + Text(0, 9), 70))->EqualsAlone());
      const StreamPtr again = sim.Serve(Ask(Text(length, length), 70));
      EXPECT_TRUE(again->EqualsAlone());
      EXPECT_EQ(again->usage.cached_tokens, (length - 1) / 64 * 64);
    }
  }
}

TEST(Cache, SaltsKeepTenantsApartAndPromptLogprobsReadNothing) {
  Simulation sim;
  EngineRequest request = Ask(Text(0, 300), 2);
  for (const int cached : {0, 256}) {
    for (const char* salt : {"", "a", "b"}) {
      request.cache_salt = salt;
      EXPECT_EQ(sim.Serve(request)->usage.cached_tokens, cached);
    }
  }
  request.sampling.set_prompt_logprobs(1);
  const StreamPtr scored = sim.Serve(request);
  EXPECT_EQ(scored->usage.cached_tokens, 0);
  EXPECT_TRUE(scored->EqualsAlone());
}

TEST(Cache, ConcurrentRequestsComputeTheirPrefixOnce) {
  for (const int pages_per_state : {0, 3}) {
    for (const int shared : {128, 3200}) {
      Simulation sim(FakeOptions(32, pages_per_state));
      std::vector<StreamPtr> streams(20);
      for (int i = 0; i < 20; ++i) streams[i] = sim.Submit(Ask(Text(100, shared) + Text(i, 100), 5));
      sim.RunUntilIdle();
      EXPECT_EQ(sim.prefilled_rows, shared + 20 * 100);
      EXPECT_TRUE(std::ranges::all_of(streams, &Stream::EqualsAlone));
    }
  }
}

TEST(Cache, ARequestThatTurnsNanFailsAloneAndLeavesNothing) {
  Simulation sim;
  sim.behavior.turns_nan = [](uint64_t seed, int position) { return seed == 13 && position == 400; };
  const StreamPtr neighbor = sim.Submit(Ask(Text(0, 300), 500));
  sim.Steps(3);
  const int cached = sim.stats().used_pages + sim.stats().cached_pages;
  const StreamPtr bad = sim.Serve(Ask(Text(0, 700), 10, 13));
  EXPECT_EQ(*bad->status, absl::InternalError("the logits are not finite"));
  EXPECT_LE(sim.stats().used_pages + sim.stats().cached_pages, cached + 1);  // the neighbor's next page
  EXPECT_EQ(sim.stats().preemptions, 0);

  // The second reads the first one's pages before the error is known.
  const StreamPtr again = sim.Submit(Ask(Text(0, 700), 10, 13));
  const StreamPtr follower = sim.Submit(Ask(Text(0, 700), 10));
  sim.RunUntilIdle();
  EXPECT_TRUE(absl::IsInternal(*again->status));
  EXPECT_EQ(sim.stats().preemptions, 1);
  EXPECT_TRUE(follower->EqualsAlone());
  EXPECT_TRUE(neighbor->EqualsAlone());
}

}  // namespace
}  // namespace mekong::coordinator
