// Sampling on the GPU. A row is cut into slices by its width alone, so its sums do not depend on the batch.
#include "kernels/sampling.h"

#include "kernels/cuda/enqueue.h"
#include "kernels/cuda/warp.h"
#include "kernels/cutoff.h"

namespace mekong::kernels::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kSliceColumns = 2048;

__global__ void __launch_bounds__(kThreads) ScoreKernel(const __grid_constant__ ScoreTokens op) {
  WaitForPreviousKernel();
  const int row = blockIdx.y, end = min(op.scores.columns, static_cast<int>(blockIdx.x + 1) * kSliceColumns);
  const Draw draw = op.sampler.draws[row];
  for (int column = blockIdx.x * kSliceColumns + threadIdx.x; column < end; column += kThreads) {
    op.scores[row][column] =
        column < op.logits.columns ? Score(op.sampler, draw, column, op.logits[row][column]) : -INFINITY;
  }
}

// Called by the whole block, with a float of shared memory for each warp, which is free again on return.
__device__ float BlockMax(float value, float* shared) {
  value = WarpMax(value);
  if (Lane() == 0) shared[Warp()] = value;
  __syncthreads();
  value = WarpMax(Lane() < blockDim.x / kWarpSize ? shared[Lane()] : -INFINITY);
  __syncthreads();
  return value;
}

// ---- The cutoff: one block a row ----

constexpr int kCutoffThreads = 512;

struct CutoffShared {
  uint64_t bins[kDepthDigits];
  float maxima[kCutoffThreads / kWarpSize];
  Crossing crossing;
};

// The Row of kernels/cutoff.h.
struct GatheredRow {
  const FindCutoff& op;
  CutoffShared& shared;

  template <class Visit>
  __device__ void ForOwnScores(Visit visit) const {
    for (int rank = 0; rank < op.ranks; ++rank) {
      const float* scores = op.scores[blockIdx.x] + rank * op.rank_stride;
#pragma unroll 4
      for (int column = threadIdx.x; column < op.scores.columns; column += kCutoffThreads)
        visit(scores[column]);
    }
  }

  __device__ float Max() const {
    float best = -INFINITY;
    ForOwnScores([&](float score) { best = fmaxf(best, score); });
    return BlockMax(best, shared.maxima);
  }

  template <class Count>
  __device__ void Tally(Count count) const {
    for (int bin = threadIdx.x; bin < kDepthDigits; bin += kCutoffThreads) shared.bins[bin] = 0;
    __syncthreads();
    ForOwnScores([&](float score) {
      count(score, [&](int bin, unsigned long long weight) {
        atomicAdd(reinterpret_cast<unsigned long long*>(shared.bins + bin), weight);
      });
    });
    __syncthreads();
  }

  template <class Look>
  __device__ Crossing Inspect(Look look) const {
    if (threadIdx.x == 0) shared.crossing = look(shared.bins);
    __syncthreads();
    return shared.crossing;
  }
};

__global__ void __launch_bounds__(kCutoffThreads) CutoffKernel(const __grid_constant__ FindCutoff op) {
  WaitForPreviousKernel();
  GatheredRow row{op, Shared<CutoffShared>()};
  const float cutoff = Cutoff(op.sampler.params[op.sampler.draws[blockIdx.x].slot], row);
  if (threadIdx.x == 0) op.cutoffs[blockIdx.x] = cutoff;
}

// ---- The shortlist: each block sums up a slice, and the last of a row's merges them ----

// Orders by value and then by falling column. Zero stands for no entry.
using Key = unsigned long long;

__device__ Key MakeKey(float value, int column) {
  if (!(value > -INFINITY)) return 0;
  const uint32_t bits = __float_as_uint(value + 0.0f);  // -0 ties with +0
  return Key{bits >> 31 ? ~bits : bits | 0x80000000} << 32 | ~static_cast<uint32_t>(column);
}
__device__ int ColumnOf(Key key) { return ~static_cast<uint32_t>(key); }

// Its keys are read again in each round of the merge, through L1, so it shares no cache line with another
// row's.
struct alignas(128) SliceSummary {
  Key candidates[kMaxCandidates];
  Key alternatives[kMaxAlternatives];
  float max_logit;
  float sum_exp;
  int finite;
};

struct ShortlistShared {
  Key of_warp[2][kWarps];
  Key merged[kMaxCandidates];
  float partial[kWarps];
  int last;
};

__device__ Key WarpMaxKey(Key key) {
  const uint32_t high = ReduceMax(static_cast<uint32_t>(key >> 32));
  return Key{high} << 32 | ReduceMax(key >> 32 == high ? static_cast<uint32_t>(key) : 0);
}

// The whole block writes the `limit` largest of key(0) to key(count - 1) in falling order, then zeros, and
// returns how many there were. Each round takes the best of the threads' bests; only its owner looks again.
template <class KeyOf>
__device__ int Largest(int count, int limit, KeyOf key_of, ShortlistShared& shared, Key* out) {
  const auto best_below = [&](Key ceiling) {
    Key best = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += kThreads) {
      if (const Key key = key_of(i); key < ceiling && key > best) best = key;
    }
    return best;
  };
  int found = 0;
  Key own = limit > 0 ? best_below(~Key{0}) : 0;
  for (int round = 0; round < limit; ++round) {
    Key* of_warp = shared.of_warp[round % 2];
    if (const Key best = WarpMaxKey(own); Lane() == 0) of_warp[Warp()] = best;
    __syncthreads();
    Key winner = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) winner = of_warp[warp] > winner ? of_warp[warp] : winner;
    if (threadIdx.x == 0) out[round] = winner;
    found += winner != 0;
    if (winner != 0 && own == winner && round + 1 < limit) own = best_below(winner);
  }
  __syncthreads();
  return found;
}

__device__ void SummarizeSlice(const MakeShortlist& op, const Draw& draw, int candidates,
                               ShortlistShared& shared, SliceSummary& summary) {
  const int row = blockIdx.y, first = blockIdx.x * kSliceColumns;
  const int count = min(kSliceColumns, op.logits.columns - first);
  const float *logits = op.logits[row] + first, *scores = op.scores[row] + first;
  const SamplingParams& params = op.sampler.params[draw.slot];

  float max_logit = -INFINITY;
  bool broken = false;
  for (int i = threadIdx.x; i < count; i += kThreads) {
    max_logit = fmaxf(max_logit, logits[i]);
    broken |= !(fabsf(logits[i]) < INFINITY);
  }
  broken = __syncthreads_or(broken);
  if (threadIdx.x == 0) summary.finite = !broken;

  if (params.Narrow()) {
    Largest(
        count, candidates, [&](int i) { return MakeKey(scores[i], first + i); }, shared, summary.candidates);
  } else {
    const float cutoff = op.cutoffs ? op.cutoffs[row] : -INFINITY;
    const uint64_t noise = NoiseKey(params, draw.position);
    const auto noisy = [&](int i) -> Key {
      if (scores[i] < cutoff) return 0;
      return MakeKey(scores[i] + Gumbel(Uniform(noise, op.sampler.first_token + first + i)), first + i);
    };
    Largest(count, candidates, noisy, shared, summary.candidates);
  }
  if (draw.alternatives < 0) return;

  Largest(
      count, draw.alternatives, [&](int i) { return MakeKey(logits[i], first + i); }, shared,
      summary.alternatives);
  max_logit = BlockMax(max_logit, shared.partial);
  float sum = 0;
  for (int i = threadIdx.x; i < count; i += kThreads) sum += expf(logits[i] - max_logit);
  sum = BlockSum(sum, shared.partial);
  if (threadIdx.x == 0) summary.max_logit = max_logit, summary.sum_exp = sum;
}

__device__ void MergeSlices(const MakeShortlist& op, const Draw& draw, int candidates,
                            ShortlistShared& shared, const SliceSummary* summaries) {
  const int row = blockIdx.y, slices = gridDim.x, first_token = op.sampler.first_token;
  const float* logits = op.logits[row];
  Shortlist& list = op.shortlists[row];

  bool broken = false;
  for (int i = threadIdx.x; i < slices; i += kThreads) broken |= !__ldcg(&summaries[i].finite);
  broken = __syncthreads_or(broken);
  int found = Largest(
      slices * candidates, candidates,
      [&](int i) { return summaries[i / candidates].candidates[i % candidates]; }, shared, shared.merged);
  if (threadIdx.x < found) {
    const int column = ColumnOf(shared.merged[threadIdx.x]);
    list.candidates[threadIdx.x] = {first_token + column, op.scores[row][column], logits[column]};
  }
  if (threadIdx.x == 0) list.finite = !broken, list.candidate_count = found;
  if (draw.alternatives < 0) return;

  const int wanted = draw.alternatives;
  found = Largest(
      slices * wanted, wanted, [&](int i) { return summaries[i / wanted].alternatives[i % wanted]; }, shared,
      shared.merged);
  if (threadIdx.x < found) {
    const int column = ColumnOf(shared.merged[threadIdx.x]);
    list.alternatives[threadIdx.x] = {first_token + column, logits[column]};
  }
  float max_logit = -INFINITY, sum = 0;
  for (int i = threadIdx.x; i < slices; i += kThreads)
    max_logit = fmaxf(max_logit, __ldcg(&summaries[i].max_logit));
  max_logit = BlockMax(max_logit, shared.partial);
  for (int i = threadIdx.x; i < slices && op.logits.columns > 0; i += kThreads) {
    sum += __ldcg(&summaries[i].sum_exp) * expf(__ldcg(&summaries[i].max_logit) - max_logit);
  }
  sum = BlockSum(sum, shared.partial);
  if (threadIdx.x != 0) return;
  const int given = draw.given - first_token;
  list.alternative_count = found;
  list.max_logit = max_logit;
  list.sum_exp = sum;
  list.given_logit = given >= 0 && given < op.logits.columns ? logits[given] : -INFINITY;
}

__global__ void __launch_bounds__(kThreads)
    ShortlistKernel(const __grid_constant__ MakeShortlist op, SliceSummary* summaries, int* arrivals) {
  WaitForPreviousKernel();
  auto& shared = Shared<ShortlistShared>();
  const Draw draw = op.sampler.draws[blockIdx.y];
  const SamplingParams& params = op.sampler.params[draw.slot];
  const int candidates = draw.given >= 0 ? 0 : params.Narrow() ? params.top_k : 1;
  summaries += blockIdx.y * gridDim.x;
  SummarizeSlice(op, draw, candidates, shared, summaries[blockIdx.x]);
  if (ArrivesLast(arrivals + blockIdx.y, gridDim.x, shared.last))
    MergeSlices(op, draw, candidates, shared, summaries);
}

}  // namespace

void Enqueue(const ScoreTokens& op, Stream& stream) {
  stream.Launch(ScoreKernel, {dim3(DivideUp(op.scores.columns, kSliceColumns), op.scores.rows), kThreads},
                op);
}

void Enqueue(const FindCutoff& op, Stream& stream) {
  stream.Launch(CutoffKernel, {dim3(op.scores.rows), kCutoffThreads, sizeof(CutoffShared)}, op);
}

void Enqueue(const MakeShortlist& op, Stream& stream) {
  const int rows = op.logits.rows,
            slices = op.logits.columns > 0 ? DivideUp(op.logits.columns, kSliceColumns) : 1;
  stream.Launch(ShortlistKernel, {dim3(slices, rows), kThreads, sizeof(ShortlistShared)}, op,
                stream.Scratch<SliceSummary>(int64_t{rows} * slices), stream.Counters(rows));
}

}  // namespace mekong::kernels::cuda
