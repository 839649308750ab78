// Scores and shortlists. Threads share a row by spans of fixed columns, which are then merged in order.
#include "kernels/sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <span>

#include "kernels/cpu/run.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/sampling.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "hwy/contrib/math/math-inl.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int kBlock = 256;
constexpr int kSpan = 32 * kBlock;

// Calls visit(vector, first column) for the columns from `first` to `end`, padding the last vector.
template <class Visit>
HWY_INLINE void ForVectors(const float* values, int first, int end, float padding, Visit visit) {
  for (; first + kLanes <= end; first += kLanes) visit(Get(values + first), first);
  if (first < end) visit(hn::LoadNOr(Splat(padding), kF32, values + first, end - first), first);
}

// Calls visit(column) for each value above `floor`, which `visit` may raise.
template <class Visit>
HWY_INLINE void ForEachAbove(const float* values, int first, int end, const float& floor, Visit visit) {
  ForVectors(values, first, end, -INFINITY, [&](Floats vector, int start) HWY_ATTR {
    for (uint64_t above = hn::BitsFromMask(kF32, vector > Splat(floor)); above != 0; above &= above - 1) {
      if (const int column = start + std::countr_zero(above); values[column] > floor) visit(column);
    }
  });
}

HWY_INLINE float Max(const float* values, int first, int end) {
  Floats best = Splat(-INFINITY);
  ForVectors(values, first, end, -INFINITY,
             [&](Floats vector, int) HWY_ATTR { best = hn::Max(best, vector); });
  return hn::ReduceMax(kF32, best);
}

bool AllFinite(const float* values, int first, int end) {
  auto nans = hn::Zero(kU32);  // x - x is +0 unless x is infinite or NaN
  ForVectors(values, first, end, 0,
             [&](Floats x, int) HWY_ATTR { nans |= hn::BitCast(kU32, hn::Sub(x, x)); });
  return hn::AllTrue(kU32, nans == hn::Zero(kU32));
}

// Block by block, since one float would lose the small terms.
double SumExp(const float* values, int first, int end, float max) {
  double total = 0;
  for (; first < end; first += kBlock) {
    Floats sum = Splat(0);
    ForVectors(values, first, std::min(first + kBlock, end), -INFINITY, [&](Floats vector, int) HWY_ATTR {
      sum += hn::Exp(kF32, hn::Max(vector - Splat(max), Splat(-80)));
    });
    total += hn::ReduceSum(kF32, sum);
  }
  return total;
}

// The columns of the `limit` largest values above -infinity, in falling order, the lower column first on a
// tie.
class Ranking {
 public:
  Ranking(const float* values, int limit)
      : values_(values), limit_(limit), floor_(limit > 0 ? -INFINITY : INFINITY) {}

  // From left to right.
  void Scan(int first, int end) {
    ForEachAbove(values_, first, end, floor_, [&](int column) HWY_ATTR {
      int place = found_ < limit_ ? found_++ : limit_ - 1;
      for (; place > 0 && values_[columns_[place - 1]] < values_[column]; --place) {
        columns_[place] = columns_[place - 1];
      }
      columns_[place] = column;
      if (found_ == limit_) floor_ = values_[columns_[limit_ - 1]];
    });
  }

  std::span<int> columns() { return std::span(columns_, found_); }

 private:
  static_assert(kMaxAlternatives <= kMaxCandidates);

  const float* values_;
  int limit_;
  float floor_;
  int found_ = 0;
  int columns_[kMaxCandidates];
};

// Notes each block's largest value in `peaks`, which is indexed from the row's start.
void FindPeaks(const float* values, int first, int end, float* peaks) {
  for (; first < end; first += kBlock)
    peaks[first / kBlock] = Max(values, first, std::min(first + kBlock, end));
}

// The `limit` largest values of a row lie in the `limit` blocks with the highest peaks.
Ranking Largest(const float* values, int count, const float* peaks, int limit) {
  Ranking blocks(peaks, limit), largest(values, limit);
  blocks.Scan(0, DivideUp(count, kBlock));
  std::ranges::sort(blocks.columns());
  for (const int block : blocks.columns())
    largest.Scan(block * kBlock, std::min((block + 1) * kBlock, count));
  return largest;
}

struct Lucky {
  int column = -1;
  float noisy = -INFINITY;
};

// The best noisy score among those at or above `cutoff`. The leading zeros of a token's random bits bound its
// noise, which rules out nearly all before a logarithm is taken.
Lucky Luckiest(const float* scores, int first, int end, float cutoff, uint64_t key, int first_token) {
  Lucky best;
  for (; first < end; first += kBlock) {
    const int count = std::min(kBlock, end - first), token = first_token + first;
    if (Max(scores, first, first + count) < cutoff) continue;
    uint32_t bits[kBlock];
    uint64_t counter = key + token * kGoldenRatio;  // as in Uniform
    for (int i = 0; i < kBlock; ++i, counter += kGoldenRatio) bits[i] = Mix(counter) >> 32;
    float bounds[kBlock];
    ForVectors(scores + first, 0, count, -INFINITY, [&](Floats score, int i) HWY_ATTR {
      const auto zeros =
          hn::BitCast(hn::ScalableTag<int32_t>(), hn::LeadingZeroCount(hn::LoadU(kU32, bits + i)));
      const Floats bound =
          hn::MulAdd(hn::ConvertTo(kF32, zeros) + Splat(2), Splat(std::numbers::ln2_v<float>), score);
      Put(hn::IfThenElse(score >= Splat(cutoff), bound, Splat(-INFINITY)), bounds + i);
    });
    ForEachAbove(bounds, 0, count, best.noisy, [&](int i) HWY_ATTR {
      const float noisy = scores[first + i] + Gumbel(Uniform(key, token + i));
      if (noisy > best.noisy) best = {first + i, noisy};
    });
  }
  return best;
}

void ApplyMask(const uint32_t* mask, int first_token, int first, int end, float* scores) {
  for (int column = first; column < end;) {
    const int token = first_token + column, run = std::min(32 - token % 32, end - column);
    uint32_t banned = ~mask[token / 32] >> token % 32 & ~0u >> (32 - run);
    if (banned == ~0u) std::fill_n(scores + column, 32, -INFINITY), banned = 0;
    for (; banned != 0; banned &= banned - 1) scores[column + std::countr_zero(banned)] = -INFINITY;
    column += run;
  }
}

// Scales every logit, then scores in full the tokens for which that is not all.
void ScoreSpan(const Sampler& sampler, const Draw& draw, const float* logits, int first, int end,
               float* scores) {
  const SamplingParams& params = sampler.params[draw.slot];
  const Floats scale = Splat(1 / params.temperature);
  ForVectors(logits, first, end, 0, [&](Floats vector, int column) HWY_ATTR {
    if (column + kLanes <= end) return Put(vector * scale, scores + column);
    hn::StoreN(vector * scale, kF32, scores + column, end - column);
  });
  const auto rescore = [&](int column) HWY_ATTR {
    if (column >= first && column < end) scores[column] = Score(sampler, draw, column, logits[column]);
  };
  for (int i = 0; i < params.biases; ++i) rescore(sampler.biases[draw.slot][i].token - sampler.first_token);
  if (params.Penalized()) {
    constexpr hn::ScalableTag<uint16_t> kU16;
    for (int column = first; column < end; column += 2 * kLanes) {
      const auto counts = hn::LoadN(kU16, sampler.counts[draw.slot] + column, end - column);
      for (uint64_t seen = hn::BitsFromMask(kU16, counts != hn::Zero(kU16)); seen != 0; seen &= seen - 1) {
        rescore(column + std::countr_zero(seen));
      }
    }
    for (int back = 1; back <= draw.uncounted; ++back) {
      rescore(sampler.tokens[draw.slot][draw.position - back] - sampler.first_token);
    }
  }
  if (draw.mask_row >= 0) ApplyMask(sampler.masks[draw.mask_row], sampler.first_token, first, end, scores);
}

void RunScoreTokens(const ScoreTokens& op, Context& context) {
  const int real = std::clamp(op.sampler.token_count - op.sampler.first_token, 0, op.logits.columns);
  const int spans = DivideUp(op.scores.columns, kSpan);
  context.ParallelFor(op.scores.rows * spans, [&](int task, Scratch&) HWY_ATTR {
    const int row = task / spans, first = task % spans * kSpan,
              end = std::min(first + kSpan, op.scores.columns);
    const int real_end = std::clamp(real, first, end);
    ScoreSpan(op.sampler, op.sampler.draws[row], op.logits[row], first, real_end, op.scores[row]);
    std::fill(op.scores[row] + real_end, op.scores[row] + end, -INFINITY);
  });
}

// Makes shortlists in two stages: each span of each row is surveyed, and then each row's surveys are merged.
class Shortlister {
 public:
  Shortlister(const MakeShortlist& op, Scratch& shared)
      : op_(op),
        surveys_(shared.Take<Survey>(op.logits.rows, DivideUp(op.logits.columns, kSpan))),
        score_peaks_(shared.Take<float>(op.logits.rows, DivideUp(op.logits.columns, kBlock))),
        logit_peaks_(shared.Take<float>(op.logits.rows, score_peaks_.columns)) {}

  int spans() const { return surveys_.columns; }

  void SurveySpan(int row, int span) const {
    const Draw& draw = op_.sampler.draws[row];
    const SamplingParams& params = op_.sampler.params[draw.slot];
    const int first = span * kSpan, end = std::min(first + kSpan, op_.logits.columns);
    // A finite score comes from a finite logit, so most rows' logits need not be read again.
    Survey survey = {.finite =
                         AllFinite(op_.scores[row], first, end) || AllFinite(op_.logits[row], first, end)};
    if (draw.given < 0 && params.Narrow()) {
      FindPeaks(op_.scores[row], first, end, score_peaks_[row]);
    } else if (draw.given < 0) {
      survey.lucky = Luckiest(op_.scores[row], first, end, op_.cutoffs ? op_.cutoffs[row] : -INFINITY,
                              NoiseKey(params, draw.position), op_.sampler.first_token);
    }
    if (draw.alternatives >= 0) {
      FindPeaks(op_.logits[row], first, end, logit_peaks_[row]);
      survey.max_logit = Max(logit_peaks_[row], first / kBlock, DivideUp(end, kBlock));
      survey.sum_exp = SumExp(op_.logits[row], first, end, survey.max_logit);
    }
    surveys_[row][span] = survey;
  }

  void Merge(int row) const {
    Shortlist& list = op_.shortlists[row];
    list.finite = std::ranges::all_of(SurveysOf(row), &Survey::finite);
    list.candidate_count = 0;
    if (op_.sampler.draws[row].given < 0) ListCandidates(row, list);
    if (op_.sampler.draws[row].alternatives >= 0) ListLogprobs(row, list);
  }

 private:
  struct Survey {
    bool finite;
    Lucky lucky;
    float max_logit;
    double sum_exp;  // of logit - max_logit
  };

  std::span<const Survey> SurveysOf(int row) const { return std::span(surveys_[row], spans()); }

  void ListCandidates(int row, Shortlist& list) const {
    const SamplingParams& params = op_.sampler.params[op_.sampler.draws[row].slot];
    const auto add = [&](int column) HWY_ATTR {
      list.candidates[list.candidate_count++] = {op_.sampler.first_token + column, op_.scores[row][column],
                                                 op_.logits[row][column]};
    };
    if (params.Narrow()) {
      Ranking best = Largest(op_.scores[row], op_.logits.columns, score_peaks_[row], params.top_k);
      for (const int column : best.columns()) add(column);
      return;
    }
    Lucky best;
    for (const Survey& survey : SurveysOf(row)) {
      if (survey.lucky.noisy > best.noisy) best = survey.lucky;
    }
    if (best.column >= 0) add(best.column);
  }

  void ListLogprobs(int row, Shortlist& list) const {
    const Draw& draw = op_.sampler.draws[row];
    const float* logits = op_.logits[row];
    const int count = op_.logits.columns, given = draw.given - op_.sampler.first_token;
    list.max_logit = Max(logit_peaks_[row], 0, logit_peaks_.columns);
    double total = 0;
    for (const Survey& survey : SurveysOf(row))
      total += survey.sum_exp * std::exp(survey.max_logit - list.max_logit);
    list.sum_exp = total;
    list.given_logit = given >= 0 && given < count ? logits[given] : -INFINITY;
    list.alternative_count = 0;
    Ranking best = Largest(logits, count, logit_peaks_[row], draw.alternatives);
    for (const int column : best.columns()) {
      list.alternatives[list.alternative_count++] = {op_.sampler.first_token + column, logits[column]};
    }
  }

  const MakeShortlist& op_;
  Matrix<Survey> surveys_;     // [row, span]
  Matrix<float> score_peaks_;  // [row, block]
  Matrix<float> logit_peaks_;
};

void RunMakeShortlist(const MakeShortlist& op, Context& context) {
  const Shortlister shortlister(op, context.shared());
  const int spans = shortlister.spans();
  context.ParallelFor(op.logits.rows * spans, [&](int task, Scratch&) HWY_ATTR {
    shortlister.SurveySpan(task / spans, task % spans);
  });
  context.ParallelFor(op.logits.rows, [&](int row, Scratch&) HWY_ATTR { shortlister.Merge(row); });
}

}  // namespace
}  // namespace mekong::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::kernels::cpu {

HWY_EXPORT(RunScoreTokens);
HWY_EXPORT(RunMakeShortlist);

void Run(const ScoreTokens& op, Context& context) { HWY_DYNAMIC_DISPATCH(RunScoreTokens)(op, context); }
void Run(const MakeShortlist& op, Context& context) { HWY_DYNAMIC_DISPATCH(RunMakeShortlist)(op, context); }

}  // namespace mekong::kernels::cpu
#endif
