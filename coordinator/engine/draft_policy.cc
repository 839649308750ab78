#include "coordinator/engine/draft_policy.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>

namespace mekong::coordinator {
namespace {

// Workers record a graph for each depth, and a fourth draft is seldom right to stop at.
constexpr std::array kDepths = {0, 1, 2, 3, 5};
constexpr double kAssumedDraftCost = 0.75;  // in plain steps: drafts do not pay until measured
constexpr double kRequiredGain = 1.03;      // over a plain step
constexpr double kDoubt = 0.7;              // a comparison's error, for each unit of jitter
constexpr double kFade = 1 - 1.0 / 48;      // of acceptance counts, in each step

constexpr int kProbeSteps = 2;
constexpr double kProbeShare = 0.01;  // of decode time
constexpr double kFirstCredit = 1.5;
constexpr double kMinProbeLoss = 0.1;
constexpr int kComparisonsKept = 8;

constexpr int kSmallestVocabulary = 32768;
constexpr int kTokensPerChoice = 128;
// The share of tokens that must be out of reach before drafting from all ids repays its time.
constexpr double kFullVocabularyCost = 0.3;

}  // namespace

DraftDepth::Load& DraftDepth::LoadFor(int batch) {
  const int index = std::bit_width<unsigned>(batch - 1);
  if (loads_[index]) return *loads_[index];
  Load load = {.credit = kFirstCredit};
  for (int depth = 0; depth <= kMaxDrafts; ++depth) load.costs[depth] = 1 + kAssumedDraftCost * depth;
  int nearest = loads_.size();
  for (int other = 0; other < loads_.size(); ++other) {
    if (!loads_[other] || std::abs(other - index) > nearest) continue;
    nearest = std::abs(other - index);
    load.costs = loads_[other]->costs;
  }
  return loads_[index].emplace(load);
}

DraftDepth::ByDepth DraftDepth::ExpectedTokens() const {
  ByDepth tokens = {1};
  double rate = accepted_[1] / reached_[1];
  double survival = 1;
  for (int draft = 1; draft <= kMaxDrafts; ++draft) {
    // A draft that is seldom reached is taken to fare like the one before it.
    rate = (accepted_[draft] + 2 * rate) / (reached_[draft] + 2);
    survival *= rate;
    tokens[draft] = tokens[draft - 1] + survival;
  }
  return tokens;
}

int DraftDepth::Choose(int batch, int limit) {
  if (limit == 0) return 0;
  Load& load = LoadFor(batch);
  const auto run = [&](int depth) {
    load.last_run[depth] = ++steps_;
    return depth;
  };
  if (probe_steps_left_ > 0) {
    --probe_steps_left_;
    return run(std::min(probe_depth_, limit));
  }

  const ByDepth tokens = ExpectedTokens();
  // Drafts must win by more than the error of their measured cost.
  const auto speed = [&](int depth) {
    const double doubt = kDoubt * jitter_ / std::sqrt(1 + load.comparisons[depth]);
    return tokens[depth] / load.costs[depth] / (depth > 0 ? kRequiredGain + doubt : 1);
  };
  const int choices = std::ranges::upper_bound(kDepths, limit) - kDepths.begin();
  const int best_index =
      std::ranges::max_element(kDepths.begin(), kDepths.begin() + choices, {}, speed) - kDepths.begin();
  const int best = kDepths[best_index];

  // No drafts and the two neighbours are each tried once the time that it loses has been saved up.
  const auto price = [&](int depth) {
    return kProbeSteps *
           std::max(load.costs[depth] / load.costs[best] - tokens[depth] / tokens[best], kMinProbeLoss);
  };
  const auto urgency = [&](int depth) { return (steps_ - load.last_run[depth]) / price(depth); };
  int rival = best;
  for (const int index : {0, best_index - 1, best_index + 1}) {
    if (index < 0 || index >= choices || index == best_index) continue;
    if (rival == best || urgency(kDepths[index]) > urgency(rival)) rival = kDepths[index];
  }
  load.credit += kProbeShare;
  const bool comparable = run_.depth == best && run_.steps >= kProbeSteps;
  if (load.credit < price(rival) || !comparable) return run(best);
  load.credit -= price(rival);
  probe_depth_ = rival;
  probe_steps_left_ = kProbeSteps - 1;
  return run(rival);
}

void DraftDepth::Observe(const DraftTally& tally) {
  ObserveAcceptance(tally);
  if (tally.seconds > 0) ObserveTime(tally);
}

void DraftDepth::ObserveAcceptance(const DraftTally& tally) {
  int accepted = 0;
  for (int draft = kMaxDrafts; draft >= 1; --draft) {
    if (draft > 1 || reached_[1] > 4) {  // the first draft's rate is never forgotten
      reached_[draft] *= kFade;
      accepted_[draft] *= kFade;
    }
    if (draft > tally.drafts) continue;
    accepted += tally.rows_by_accepted[draft];
    accepted_[draft] += accepted;
    reached_[draft] += accepted + tally.rows_by_accepted[draft - 1];
  }
}

void DraftDepth::ObserveTime(const DraftTally& tally) {
  const bool same_load = std::abs(tally.batch - run_.batch) * 8 <= run_.batch;
  if (!same_load || tally.drafts != run_.depth) {
    previous_run_ = same_load ? run_ : Run();
    run_ = {.batch = tally.batch, .depth = tally.drafts};
  }
  run_.latest_seconds[run_.steps++ % run_.latest_seconds.size()] = tally.seconds;
  if (run_.steps >= 2) {
    jitter_ = std::lerp(jitter_, std::abs(std::log(run_.latest_seconds[0] / run_.latest_seconds[1])), 0.1);
  }
  if (run_.steps == kProbeSteps && previous_run_.steps >= kProbeSteps) CompareRuns();
}

void DraftDepth::CompareRuns() {
  const int depth = run_.depth;
  const int base = previous_run_.depth;
  // More drafts are never quicker, nor much slower than as many plain steps.
  const double extreme = (1 + 1.25 * depth) / (1 + 1.25 * base);
  const double ratio =
      std::clamp(std::ranges::min(run_.latest_seconds) / std::ranges::min(previous_run_.latest_seconds),
                 std::min(1.0, extreme), std::max(1.0, extreme));
  Load& load = LoadFor(run_.batch);
  ByDepth& costs = load.costs;
  load.comparisons[base] = std::max(load.comparisons[base], 1);
  load.comparisons[depth] = std::min(load.comparisons[depth] + 1, kComparisonsKept);
  costs[depth] *= std::pow(ratio * costs[base] / costs[depth], 1.0 / load.comparisons[depth]);
  for (int other = 0; other <= kMaxDrafts; ++other) {
    if (load.comparisons[other] > 0) continue;
    const double on_the_line = std::lerp(costs[base], costs[depth], 1.0 * (other - base) / (depth - base));
    costs[other] = std::max(on_the_line, costs[base] * std::min(1.0, (1.0 + other) / (1 + base)));
  }
}

DraftVocabulary::DraftVocabulary(int token_count) {
  for (int end = kSmallestVocabulary; end * 3 / 2 <= token_count; end *= 2) bands_.push_back({end});
  bands_.push_back({token_count});
  if (bands_.size() > 1) size_ = kSmallestVocabulary;
}

void DraftVocabulary::Observe(int32_t token) {
  auto band = bands_.begin();
  while (token >= band->end && band + 1 != bands_.end()) ++band;
  ++band->tokens;
  if (++tokens_since_choice_ == kTokensPerChoice) Choose();
}

void DraftVocabulary::Choose() {
  double total = 0;
  for (const Band& band : bands_) total += band.tokens;
  const int all = bands_.back().end;
  double reached = 0;
  double best_gain = -1;
  for (Band& band : bands_) {
    reached += band.tokens / total;
    const double gain = reached - kFullVocabularyCost * band.end / all;
    if (gain > best_gain) {
      best_gain = gain;
      size_ = band.end == all ? 0 : band.end;
    }
    band.tokens *= 0.75;
  }
  tokens_since_choice_ = 0;
}

}  // namespace mekong::coordinator
