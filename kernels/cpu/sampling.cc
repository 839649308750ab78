// Sampling on the CPU, one task a row. Next to the output head it is light, so the baseline vectors do.
#include "kernels/sampling.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>

#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"
#include "kernels/cpu/run.h"
#include "kernels/cutoff.h"

namespace mekong::kernels::cpu {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
constexpr hn::ScalableTag<float> kFloats;
using Floats = hn::Vec<decltype(kFloats)>;

// Calls visit(vector, first column) along a row, padding the last vector.
template <class Visit>
void ForVectors(const float* values, int count, float padding, Visit visit) {
  const int lanes = hn::Lanes(kFloats);
  int column = 0;
  for (; column + lanes <= count; column += lanes) visit(hn::LoadU(kFloats, values + column), column);
  if (column < count)
    visit(hn::LoadNOr(hn::Set(kFloats, padding), kFloats, values + column, count - column), column);
}

// Calls visit(column) for each value above `floor`, which `visit` may raise.
template <class Visit>
void ForEachAbove(const float* values, int count, const float& floor, Visit visit) {
  ForVectors(values, count, -INFINITY, [&](Floats vector, int first) {
    if (hn::AllFalse(kFloats, hn::Gt(vector, hn::Set(kFloats, floor)))) return;
    for (int column = first; column < std::min<int>(count, first + hn::Lanes(kFloats)); ++column) {
      if (values[column] > floor) visit(column);
    }
  });
}

float Max(const float* values, int count) {
  Floats best = hn::Set(kFloats, -INFINITY);
  ForVectors(values, count, -INFINITY, [&](Floats vector, int) { best = hn::Max(best, vector); });
  return hn::ReduceMax(kFloats, best);
}

bool AllFinite(const float* values, int count) {
  auto finite = hn::IsFinite(hn::Zero(kFloats));
  ForVectors(values, count, 0, [&](Floats vector, int) { finite = hn::And(finite, hn::IsFinite(vector)); });
  return hn::AllTrue(kFloats, finite);
}

// In blocks, since one float would lose the small terms of a whole vocabulary.
float SumExp(const float* values, int count, float max) {
  constexpr int kBlock = 256;
  double total = 0;
  for (int first = 0; first < count; first += kBlock) {
    Floats sum = hn::Zero(kFloats);
    ForVectors(values + first, std::min(kBlock, count - first), -INFINITY, [&](Floats vector, int) {
      const Floats below = hn::Max(hn::Sub(vector, hn::Set(kFloats, max)), hn::Set(kFloats, -80));
      sum = hn::Add(sum, hn::Exp(kFloats, below));
    });
    total += hn::ReduceSum(kFloats, sum);
  }
  return total;
}

// The columns of the `limit` largest values above -infinity, in falling order. Returns how many.
int Largest(const float* values, int count, int limit, int* columns) {
  int found = 0;
  float floor = limit > 0 ? -INFINITY : INFINITY;
  ForEachAbove(values, count, floor, [&](int column) {
    int place = found < limit ? found++ : limit - 1;
    for (; place > 0 && values[columns[place - 1]] < values[column]; --place)
      columns[place] = columns[place - 1];
    columns[place] = column;
    if (found == limit) floor = values[columns[limit - 1]];
  });
  return found;
}

// The column with the best noisy score among those at or above `cutoff`, or -1.
int Luckiest(const float* scores, int count, float cutoff, uint64_t key, int first_token) {
  int winner = -1;
  float best = -INFINITY;
  ForEachAbove(scores, count, std::nextafter(cutoff, -INFINITY), [&](int column) {
    const float uniform = Uniform(key, first_token + column);
    const int halvings = 128 - static_cast<int>(BitCast<uint32_t>(uniform) >> 23);  // over -log2(uniform)
    if (scores[column] + halvings * std::numbers::ln2_v<float> < best) return;
    if (const float noisy = scores[column] + Gumbel(uniform); noisy > best) best = noisy, winner = column;
  });
  return winner;
}

// Scales every logit, then scores in full the tokens for which that is not all.
void ScoreRow(const Sampler& sampler, const Draw& draw, const float* logits, int columns, float* scores) {
  const SamplingParams& params = sampler.params[draw.slot];
  const Floats scale = hn::Set(kFloats, 1 / params.temperature);
  ForVectors(logits, columns, 0, [&](Floats vector, int first) {
    hn::StoreN(hn::Mul(vector, scale), kFloats, scores + first, columns - first);
  });
  const auto rescore = [&](int column) {
    if (column >= 0 && column < columns) scores[column] = Score(sampler, draw, column, logits[column]);
  };
  for (int i = 0; i < params.biases; ++i) rescore(sampler.biases[draw.slot][i].token - sampler.first_token);
  if (params.Penalized()) {
    const uint16_t* counts = sampler.counts[draw.slot];
    for (int column = 0; column < columns; ++column) {
      if (counts[column] != 0) rescore(column);
    }
    for (int back = 1; back <= draw.uncounted; ++back) {
      rescore(sampler.tokens[draw.slot][draw.position - back] - sampler.first_token);
    }
  }
  if (draw.mask_row < 0) return;
  const uint32_t* mask = sampler.masks[draw.mask_row];
  for (int column = 0; column < columns;) {
    const int token = sampler.first_token + column, run = std::min(32 - token % 32, columns - column);
    uint32_t banned = ~mask[token / 32] >> token % 32 & ~0u >> (32 - run);
    if (banned == ~0u) std::fill_n(scores + column, 32, -INFINITY), banned = 0;
    for (; banned != 0; banned &= banned - 1) scores[column + std::countr_zero(banned)] = -INFINITY;
    column += run;
  }
}

// The Row of kernels/cutoff.h.
struct GatheredRow {
  const FindCutoff& op;
  int row;
  std::array<uint64_t, kDepthDigits> bins;

  const float* Scores(int rank) const { return op.scores[row] + rank * op.rank_stride; }

  float Max() const {
    float best = -INFINITY;
    for (int rank = 0; rank < op.ranks; ++rank)
      best = std::max(best, cpu::Max(Scores(rank), op.scores.columns));
    return best;
  }

  template <class Count>
  void Tally(Count count) {
    bins.fill(0);
    for (int rank = 0; rank < op.ranks; ++rank) {
      for (int column = 0; column < op.scores.columns; ++column) {
        count(Scores(rank)[column], [&](int bin, uint64_t weight) { bins[bin] += weight; });
      }
    }
  }

  template <class Look>
  Crossing Inspect(Look look) const {
    return look(bins.data());
  }
};

void ListCandidates(const MakeShortlist& op, int row, Shortlist& list) {
  const Draw& draw = op.sampler.draws[row];
  const SamplingParams& params = op.sampler.params[draw.slot];
  const float* scores = op.scores[row];
  int columns[kMaxCandidates];
  if (params.Narrow()) {
    list.candidate_count = Largest(scores, op.logits.columns, params.top_k, columns);
  } else {
    columns[0] = Luckiest(scores, op.logits.columns, op.cutoffs ? op.cutoffs[row] : -INFINITY,
                          NoiseKey(params, draw.position), op.sampler.first_token);
    list.candidate_count = columns[0] >= 0;
  }
  for (int i = 0; i < list.candidate_count; ++i) {
    list.candidates[i] = {op.sampler.first_token + columns[i], scores[columns[i]],
                          op.logits[row][columns[i]]};
  }
}

void ListLogprobs(const MakeShortlist& op, int row, Shortlist& list) {
  const Draw& draw = op.sampler.draws[row];
  const float* logits = op.logits[row];
  const int count = op.logits.columns, given = draw.given - op.sampler.first_token;
  list.max_logit = Max(logits, count);
  list.sum_exp = SumExp(logits, count, list.max_logit);
  list.given_logit = given >= 0 && given < count ? logits[given] : -INFINITY;
  int columns[kMaxAlternatives];
  list.alternative_count = Largest(logits, count, draw.alternatives, columns);
  for (int i = 0; i < list.alternative_count; ++i) {
    list.alternatives[i] = {op.sampler.first_token + columns[i], logits[columns[i]]};
  }
}

}  // namespace

void Run(const ScoreTokens& op, Context& context) {
  const int real = std::clamp(op.sampler.token_count - op.sampler.first_token, 0, op.logits.columns);
  context.ParallelFor(op.scores.rows, [&](int64_t row, Scratch&) {
    ScoreRow(op.sampler, op.sampler.draws[row], op.logits[row], real, op.scores[row]);
    std::fill(op.scores[row] + real, op.scores[row] + op.scores.columns, -INFINITY);
  });
}

void Run(const FindCutoff& op, Context& context) {
  context.ParallelFor(op.scores.rows, [&](int64_t row, Scratch&) {
    GatheredRow scores{op, static_cast<int>(row)};
    op.cutoffs[row] = Cutoff(op.sampler.params[op.sampler.draws[row].slot], scores);
  });
}

void Run(const MakeShortlist& op, Context& context) {
  context.ParallelFor(op.logits.rows, [&](int64_t row, Scratch&) {
    Shortlist& list = op.shortlists[row];
    list.finite = AllFinite(op.logits[row], op.logits.columns);
    list.candidate_count = 0;
    if (op.sampler.draws[row].given < 0) ListCandidates(op, row, list);
    if (op.sampler.draws[row].alternatives >= 0) ListLogprobs(op, row, list);
  });
}

}  // namespace mekong::kernels::cpu
