// One warp picks one row's experts.
#pragma once

#include <cstdint>

#include "kernels/cuda/warp.h"
#include "kernels/experts.h"

namespace mekong::kernels::cuda {

// One of the terms of a row's sum: its `per_token` experts in order, and then the shared one.
struct alignas(8) Term {
  int matrix;  // among this rank's, or -1 if the term is another rank's
  float weight;
};

struct Pick {
  int expert;
  float logit;
};

// Lane i gets the expert with the i-th largest logit, for i below `count`. Logits are read past L1, since a
// kernel may do this before WaitForPreviousKernel().
template <int kPerLane>
__device__ Pick PickLargest(const float* logits, int experts, int count) {
  // Keys order as the logits do. NaN comes below them, and 0 marks no expert.
  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarpSize + Lane();
    const float logit = __ldcg(logits + min(expert, experts - 1)) + 0.0f;  // -0 ties with 0
    const uint32_t bits = __float_as_uint(logit);
    keys[i] = expert >= experts ? 0 : isnan(logit) ? 1 : bits >> 31 ? ~bits : bits | 0x80000000;
  }
  Pick pick = {0, -INFINITY};
#pragma unroll 1
  for (int round = 0; round < count; ++round) {
    uint32_t best = 0, index = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (keys[i] > best) best = keys[i], index = i;
    }
    const uint32_t top = ReduceMax(best);
    const int expert = ReduceMin(best == top ? index * kWarpSize + Lane() : ~0u);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = i * kWarpSize + Lane() == expert ? 0 : keys[i];
    if (Lane() == round) pick = {expert, __uint_as_float(top >> 31 ? top & 0x7fffffff : ~top)};
  }
  return pick;
}

__device__ inline Pick PickExperts(const Experts& op, int row, int count) {
  const int experts = op.router.columns - 1;
  if (experts <= 8 * kWarpSize) return PickLargest<8>(op.router[row], experts, count);
  if (experts <= 16 * kWarpSize) return PickLargest<16>(op.router[row], experts, count);
  return PickLargest<kMaxExperts / kWarpSize>(op.router[row], experts, count);
}

__device__ inline int HeldMatrix(const Experts& op, int expert) {
  const int matrix = expert - op.first_expert;
  return matrix >= 0 && matrix < op.up.shape.count ? matrix : -1;
}

// Lane i gets term i, for i up to per_token.
__device__ inline Term Route(const Experts& op, int row) {
  const float* logits = op.router[row];
  const int experts = op.router.columns - 1;
  const float gate = __ldcg(logits + experts);
  const Pick pick = PickExperts(op, row, op.per_token);
  const float largest = Shuffle(pick.logit, 0), mass = FastExp(pick.logit - largest);
  float total = op.renormalize ? mass : 0;
  for (int expert = Lane(); expert < experts && !op.renormalize; expert += kWarpSize) {
    total += FastExp(__ldcg(logits + expert) - largest);
  }
  total = WarpSum(total);
  if (Lane() == op.per_token) return {op.shared_up.shape.rows > 0 ? 0 : -1, Sigmoid(gate)};
  return {HeldMatrix(op, pick.expert), mass / total};
}

}  // namespace mekong::kernels::cuda
