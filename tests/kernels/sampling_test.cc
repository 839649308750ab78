#include "kernels/sampling.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <vector>

#include "tests/kernels/op_test.h"

namespace mekong::kernels {
namespace {

constexpr SamplingParams kPlain{.seed = 7, .temperature = 1, .top_p = 1, .repetition_penalty = 1};

// One slot, and rows that draw from the same logits.
struct Case {
  std::vector<float> logits;
  SamplingParams params = kPlain;
  std::vector<int> cuts;  // where the second and later ranks' tokens start
  int token_count = logits.size();
  std::vector<Draw> draws;
  std::vector<int32_t> history = std::vector<int32_t>(8);
  std::vector<uint16_t> counts = std::vector<uint16_t>(logits.size());
  std::vector<TokenBias> biases;
  std::vector<uint32_t> mask = std::vector<uint32_t>(DivideUp(logits.size(), 32));

  void AddDraws(int count, int alternatives = -1) {
    for (int i = 0; i < count; ++i)
      draws.push_back({0, static_cast<int>(draws.size()), 0, -1, alternatives, -1});
  }
};

std::vector<int> ByFallingValue(const std::vector<float>& values) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return values[a] > values[b]; });
  return order;
}

// The exact distribution after temperature, top-k, top-p and min-p.
std::map<int, double> Distribution(const std::vector<float>& logits, const SamplingParams& params) {
  std::vector<int> order = ByFallingValue(logits);
  if (params.top_k > 0 && params.top_k < order.size()) order.resize(params.top_k);
  const auto mass = [&](int token) {
    return std::exp((double{logits[token]} - logits[order[0]]) / params.temperature);
  };
  double total = 0, kept = 0;
  for (int token : order) total += mass(token);
  std::map<int, double> shares;
  for (int token : order) {
    if ((params.top_p < 1 && kept >= params.top_p * total) || mass(token) < params.min_p) break;
    kept += shares[token] = mass(token);
  }
  for (auto& [token, share] : shares) share /= kept;
  return shares;
}

class SamplingTest : public OpTest {
 protected:
  // Plays every rank in turn.
  std::vector<Choice> Sample(Case c) {
    const int rows = c.draws.size(), ranks = c.cuts.size() + 1, vocabulary = c.logits.size();
    c.cuts.insert(c.cuts.begin(), 0);
    c.cuts.push_back(vocabulary);
    c.params.biases = c.biases.size();
    Sampler shared{.draws = Upload(c.draws),
                   .params = Upload(std::vector{c.params}),
                   .tokens = Upload(c.history, 1, c.history.size()),
                   .biases = Upload(c.biases, 1, c.biases.size()),
                   .masks = Upload(c.mask, 1, c.mask.size()),
                   .token_count = c.token_count};
    const Matrix<float> scores = Poisoned<float>(ranks * rows, vocabulary);
    std::vector<MakeShortlist> shortlist_ops;
    float* cutoffs = Poisoned<float>(rows);
    auto* shortlists = Poisoned<Shortlist>(ranks * rows);
    for (int rank = 0; rank < ranks; ++rank) {
      const int first = c.cuts[rank], end = c.cuts[rank + 1];
      Sampler sampler = shared;
      sampler.first_token = first;
      sampler.counts = Upload(std::vector(c.counts.begin() + first, c.counts.begin() + end), 1, end - first);
      const Matrix<const float> logits{Upload(std::vector(c.logits.begin() + first, c.logits.begin() + end)),
                                       rows, end - first, /*stride=*/0};
      RunOp(ScoreTokens{sampler, logits, scores.Rows(rank * rows, rows)});
      shortlist_ops.push_back(
          {sampler, logits, scores.Rows(rank * rows, rows), cutoffs, shortlists + rank * rows});
    }
    RunOp(FindCutoff{shared, scores.Rows(0, rows), ranks, rows * scores.stride, cutoffs});
    for (const MakeShortlist& op : shortlist_ops) RunOp(op);
    auto* choices = Poisoned<Choice>(rows);
    RunOp(ChooseToken{shared, shortlists, ranks, rows, choices});
    return Download(choices, rows);
  }

  int Greedy(Case c, Draw draw = {0, 4, 0, -1, -1, -1}) {
    c.params.top_k = 1;
    c.draws = {draw};
    return Sample(c)[0].token;
  }
};

struct Filters {
  float temperature;
  int top_k;
  float top_p, min_p;
};

TEST_F(SamplingTest, DrawsTheLuckiestOfTheTokensThatTheFiltersLeave) {
  for (const Filters filters : {Filters{1, 0, 1, 0},
                                {0.7f, 20, 0.8f, 0},
                                {3, 64, 1, 0.3f},
                                {9, 65, 1, 0},
                                {1, 0, 0.5f, 0},
                                {2, 0, 1, 0.1f},
                                {5, 300, 0.6f, 0.01f},
                                {1, 0, 1e-9f, 0},
                                {4, 100000, 1, 0}}) {
    Case c{.logits = Normal(4500, 2), .cuts = {64, 64, 4290}};
    c.params.temperature = filters.temperature;
    c.params.top_k = filters.top_k;
    c.params.top_p = filters.top_p;
    c.params.min_p = filters.min_p;
    c.AddDraws(6);
    const std::map<int, double> shares = Distribution(c.logits, c.params);
    const std::vector<Choice> choices = Sample(c);
    for (int row = 0; row < c.draws.size(); ++row) {
      const auto luckiest = std::ranges::max_element(shares, {}, [&](const auto& entry) {
        return std::log(entry.second) + Gumbel(Uniform(NoiseKey(c.params, row), entry.first));
      });
      EXPECT_EQ(choices[row].outcome, Choice::kDrawn);
      EXPECT_EQ(choices[row].token, luckiest->first)
          << "top_k " << filters.top_k << ", top_p " << filters.top_p;
    }
  }
}

// A backend may cut a row into pieces. Banning the best token each time walks the draw through all of them.
TEST_F(SamplingTest, WideRowIsScoredAndRankedAsOne) {
  constexpr int kColumns = 20011;
  const std::vector<int> planted = {20010, 8192, 16383, 5, 8191, 16384};
  Case c{.logits = Normal(kColumns)};
  for (int i = 0; i < planted.size(); ++i) c.logits[planted[i]] = 200 - 25 * i;
  c.params.presence_penalty = 500;
  std::ranges::fill(c.mask, ~0u);
  double sum = 0;
  for (float logit : c.logits) sum += std::exp(logit - 200.0);
  for (int i = 0; i < planted.size(); ++i) {
    const int token = planted[i];
    c.params.top_k = i < 3 ? 0 : 20;
    c.params.top_p = i == 1 ? 0.9f : 1;
    c.draws = {{0, i, 0, -1, /*alternatives=*/6, /*mask_row=*/0}};
    const Choice choice = Sample(c)[0];
    EXPECT_EQ(choice.token, token);
    EXPECT_NEAR(choice.logprob, c.logits[token] - 200 - std::log(sum), 1e-5);
    EXPECT_EQ(std::vector(choice.top_tokens, choice.top_tokens + choice.top_count), planted);
    if (i % 3 == 0) c.counts[token] = 1;
    if (i % 3 == 1) c.mask[token / 32] &= ~(1u << token % 32);
    if (i % 3 == 2) c.biases.push_back({token, -500, 0});
  }

  c = {.logits = Normal(kColumns, 0.1)};
  c.AddDraws(4);
  const std::vector<Choice> choices = Sample(c);
  for (int row = 0; row < c.draws.size(); ++row) {
    std::vector<float> noisy = c.logits;
    for (int token = 0; token < kColumns; ++token)
      noisy[token] += Gumbel(Uniform(NoiseKey(c.params, row), token));
    EXPECT_EQ(choices[row].token, ByFallingValue(noisy)[0]);
  }
}

// The tests above tie the ops to this rule, so it is the rule that is counted here.
TEST(NoiseTest, FrequenciesMatchTheDistribution) {
  constexpr int kDraws = 200000;
  const std::vector<float> logits = {2, 1.5f, 1, 0, 0, -1, -2, -3, -4, -5, 0.5f};
  const std::map<int, double> shares = Distribution(logits, kPlain);
  for (const int varied : {0, 1, 2}) {
    std::map<int, int> seen;
    for (int i = 0; i < kDraws; ++i) {
      SamplingParams params = kPlain;
      if (varied == 0) params.seed = i;
      if (varied == 1) params.choice = i;
      const uint64_t key = NoiseKey(params, varied == 2 ? i : 5);
      ++seen[std::ranges::max_element(shares, {}, [&](const auto& entry) {
               return logits[entry.first] + Gumbel(Uniform(key, entry.first));
             })->first];
    }
    double chi_square = 0;
    for (const auto& [token, share] : shares)
      chi_square += std::pow(seen[token] - share * kDraws, 2) / (share * kDraws);
    EXPECT_LT(chi_square, 29.6) << "10 degrees of freedom, at p = 0.001";
  }
}

TEST_F(SamplingTest, LogprobsIgnoreTemperatureAndCoverRowsWithNoToken) {
  Case c{.logits = Normal(5000, 3), .cuts = {0, 2500}, .token_count = 4990};
  c.logits[4995] = 20;
  c.logits[7] = c.logits[3000] = 15;
  c.params.temperature = 0.5f;
  c.AddDraws(1, kMaxAlternatives);
  c.draws.push_back({0, 1, 0, /*given=*/2600, 0, -1});
  double sum = 0;
  for (float logit : c.logits) sum += std::exp(double{logit});
  const std::vector<Choice> choices = Sample(c);

  EXPECT_LT(choices[0].token, c.token_count);
  EXPECT_EQ(choices[1].token, 2600);
  EXPECT_EQ(choices[1].top_count, 0);
  for (const Choice& choice : choices)
    EXPECT_NEAR(choice.logprob, c.logits[choice.token] - std::log(sum), 1e-5);
  ASSERT_EQ(choices[0].top_count, kMaxAlternatives);
  const std::vector<int> order = ByFallingValue(c.logits);
  for (int i = 0; i < kMaxAlternatives; ++i) {
    EXPECT_EQ(choices[0].top_tokens[i], order[i]);
    EXPECT_NEAR(choices[0].top_logprobs[i], c.logits[order[i]] - std::log(sum), 1e-5);
  }
}

TEST_F(SamplingTest, PenaltiesTellThePromptFromTheReplyAndCountDrafts) {
  Case c{.logits = {1, 3, 2.5f, 2}, .cuts = {1}};
  c.counts[1] = kInPrompt;
  c.params.presence_penalty = 1;
  EXPECT_EQ(Greedy(c), 1);
  c.counts[1] = 1;
  EXPECT_EQ(Greedy(c), 2);

  c.params.presence_penalty = 0;
  c.params.frequency_penalty = 0.3f;
  EXPECT_EQ(Greedy(c), 1);
  c.history[3] = 1;
  EXPECT_EQ(Greedy(c, {0, 4, /*uncounted=*/1, -1, -1, -1}), 2);

  c.params.frequency_penalty = 0;
  c.params.repetition_penalty = 1.5f;
  c.counts[1] = kInPrompt;
  EXPECT_EQ(Greedy(c), 2);
  c.logits = {-9, -1, -1.2f, -9};
  EXPECT_EQ(Greedy(c), 2);
}

TEST_F(SamplingTest, BiasesBansAndMasks) {
  Case c{.logits = Normal(200), .cuts = {70}};
  c.logits[5] = 10;
  c.biases = {{5, 0, 0}, {90, 20, 4}, {150, -1, 0}};
  EXPECT_EQ(Greedy(c, {0, 3, 0, -1, -1, -1}), 5);
  EXPECT_EQ(Greedy(c, {0, 4, 0, -1, -1, -1}), 90);
  c.mask[131 / 32] = 1u << 131 % 32;
  EXPECT_EQ(Greedy(c, {0, 4, 0, -1, -1, /*mask_row=*/0}), 131);
}

TEST_F(SamplingTest, FailedDrawsSayWhyAndLeaveAValidToken) {
  for (const float top_p : {1.0f, 0.9f}) {
    Case c{.logits = Normal(100), .cuts = {64}};
    c.params.top_p = top_p;
    c.draws = {{0, 0, 0, -1, 2, /*mask_row=*/0}};
    EXPECT_EQ(Sample(c)[0].outcome, Choice::kNothingAllowed);
    c.draws[0].mask_row = -1;
    for (const float broken : {NAN, INFINITY}) {
      c.logits[80] = broken;
      const Choice choice = Sample(c)[0];
      EXPECT_EQ(choice.outcome, Choice::kNotFinite);
      EXPECT_EQ(choice.token, 0);
    }
  }
}

}  // namespace
}  // namespace mekong::kernels
