// The last stage of sampling: every rank merges the same shortlists, and so draws the same token.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/sampling.h"

namespace mekong::kernels {

inline constexpr int kMaxRanks = 64;

struct Choice {
  enum Outcome : int32_t { kDrawn, kNotFinite, kNothingAllowed };

  Outcome outcome;
  int32_t token;  // a valid id even when the draw failed, since the next step may already be queued
  // The rest is set only where the draw asks for logprobs.
  float logprob;
  int32_t top_count;
  int32_t top_tokens[kMaxAlternatives];
  float top_logprobs[kMaxAlternatives];
};

struct ChooseToken {
  Sampler sampler;
  const Shortlist* shortlists;  // [ranks, rows]
  int ranks;
  int rows;
  Choice* choices;  // [rows]

  int64_t items() const { return rows; }

  MEKONG_HOST_DEVICE void operator()(int64_t row) const {
    const Draw& draw = sampler.draws[row];
    Choice& choice = choices[row];
    choice.token = 0;
    choice.outcome = Choice::kNotFinite;
    float logit = -INFINITY;
    for (int rank = 0; rank < ranks; ++rank) {
      if (!Of(rank, row).finite) return;
      if (draw.given >= 0) logit = fmaxf(logit, Of(rank, row).given_logit);
    }
    if (draw.given >= 0) {
      choice.token = draw.given;
    } else {
      const Candidate* winner = Winner(draw, row);
      choice.outcome = Choice::kNothingAllowed;
      if (winner == nullptr) return;
      choice.token = winner->token;
      logit = winner->logit;
    }
    choice.outcome = Choice::kDrawn;
    if (draw.alternatives >= 0) ReportLogprobs(draw, row, logit, choice);
  }

  MEKONG_HOST_DEVICE const Shortlist& Of(int rank, int64_t row) const {
    return shortlists[rank * rows + row];
  }

  // The best `limit` entries of the ranks' sorted lists; `entry(list, i)` is null past a list's end. Lower
  // ranks hold lower tokens, so ties keep their order.
  template <class Entry, class Get, class Value>
  MEKONG_HOST_DEVICE int Merge(int64_t row, int limit, Get entry, Value value, const Entry** merged) const {
    uint8_t taken[kMaxRanks];
    for (int rank = 0; rank < ranks; ++rank) taken[rank] = 0;
    for (int count = 0; count < limit; ++count) {
      int best = -1;
      for (int rank = 0; rank < ranks; ++rank) {
        const Entry* next = entry(Of(rank, row), taken[rank]);
        if (next == nullptr || (best >= 0 && value(*next) <= value(*merged[count]))) continue;
        best = rank;
        merged[count] = next;
      }
      if (best < 0) return count;
      ++taken[best];
    }
    return limit;
  }

  MEKONG_HOST_DEVICE const Candidate* Winner(const Draw& draw, int64_t row) const {
    const SamplingParams& params = sampler.params[draw.slot];
    static_assert(kMaxRanks <= kMaxCandidates);
    const Candidate* best[kMaxCandidates];
    int count = Merge(
        row, params.Narrow() ? params.top_k : ranks,
        [](const Shortlist& list, int i) { return i < list.candidate_count ? &list.candidates[i] : nullptr; },
        [](const Candidate& candidate) { return candidate.score; }, best);
    if (count <= 1) return count == 1 ? best[0] : nullptr;
    if (params.Narrow()) count = Truncate(params, best, count);

    const uint64_t key = NoiseKey(params, draw.position);
    const Candidate* winner = best[0];
    float highest = -INFINITY;
    for (int i = 0; i < count; ++i) {
      const float noisy = best[i]->score + Gumbel(Uniform(key, best[i]->token));
      if (noisy > highest) highest = noisy, winner = best[i];
    }
    return winner;
  }

  // How many of the best candidates top-p and min-p leave.
  MEKONG_HOST_DEVICE static int Truncate(const SamplingParams& params, const Candidate** best, int count) {
    const auto mass = [&](int i) { return expf(best[i]->score - best[0]->score); };
    float total = 0;
    for (int i = 0; i < count; ++i) total += mass(i);
    float kept = 1;
    for (int i = 1; i < count; ++i) {
      const float next = mass(i);
      if ((params.top_p < 1 && kept >= params.top_p * total) || next < params.min_p) return i;
      kept += next;
    }
    return count;
  }

  MEKONG_HOST_DEVICE void ReportLogprobs(const Draw& draw, int64_t row, float logit, Choice& choice) const {
    float highest = -INFINITY, sum = 0;
    for (int rank = 0; rank < ranks; ++rank) highest = fmaxf(highest, Of(rank, row).max_logit);
    for (int rank = 0; rank < ranks; ++rank) {
      sum += Of(rank, row).sum_exp * expf(Of(rank, row).max_logit - highest);
    }
    const float log_sum = logf(sum);
    choice.logprob = logit - highest - log_sum;

    const Alternative* best[kMaxAlternatives];
    choice.top_count = Merge(
        row, draw.alternatives,
        [](const Shortlist& list, int i) {
          return i < list.alternative_count ? &list.alternatives[i] : nullptr;
        },
        [](const Alternative& alternative) { return alternative.logit; }, best);
    for (int i = 0; i < choice.top_count; ++i) {
      choice.top_tokens[i] = best[i]->token;
      choice.top_logprobs[i] = best[i]->logit - highest - log_sum;
    }
  }
};

}  // namespace mekong::kernels
