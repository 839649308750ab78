// FindCutoff's search, written once for every backend. It sums integers, so their order does not matter.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/sampling.h"

namespace mekong::kernels {

// A score's depth is its distance below the best, in fixed point with two digits. Noise spans less than
// kDeepest, so a token further down is never drawn.
inline constexpr int kDepthDigits = 2048;
inline constexpr float kDeepest = 32;
inline constexpr float kDepthUnit = kDeepest / (kDepthDigits * kDepthDigits);

struct Crossing {
  int digit;
  uint64_t remaining;  // of the goal, once the digits before are counted
};

// A Row gives access to one row's scores:
//   Max()       the largest
//   Tally(f)    fills a histogram of kDepthDigits bins: f(score, add) may call add(bin, weight)
//   Inspect(f)  returns f(histogram)
//
// Returns the least depth at which the weights of the tokens down to it reach goal(their total), among the
// tokens no deeper than `limit`.
template <class Row, class Weight, class Goal>
MEKONG_HOST_DEVICE int DepthReaching(Row& row, float best, int limit, Weight weight, Goal goal) {
  const auto tally = [&](auto bin_of) {
    row.Tally([&](float score, auto add) {
      if (!(best - score < kDeepest)) return;
      const int depth = static_cast<int>((best - score) / kDepthUnit), bin = bin_of(depth);
      if (depth <= limit && bin >= 0) add(bin, weight(score));
    });
  };
  const auto cross = [](const uint64_t* bins, uint64_t remaining) {
    int digit = 0;
    while (digit + 1 < kDepthDigits && bins[digit] < remaining) remaining -= bins[digit++];
    return Crossing{digit, remaining};
  };

  tally([](int depth) { return depth / kDepthDigits; });
  const Crossing high = row.Inspect([&](const uint64_t* bins) {
    uint64_t total = 0;
    for (int digit = 0; digit < kDepthDigits; ++digit) total += bins[digit];
    return cross(bins, goal(total));
  });
  tally([&](int depth) { return depth / kDepthDigits == high.digit ? depth % kDepthDigits : -1; });
  const Crossing low = row.Inspect([&](const uint64_t* bins) { return cross(bins, high.remaining); });
  return high.digit * kDepthDigits + low.digit;
}

template <class Row>
MEKONG_HOST_DEVICE float Cutoff(const SamplingParams& params, Row& row) {
  if (!params.NeedsCutoff()) return -INFINITY;
  const float best = row.Max();
  int depth = kDepthDigits * kDepthDigits - 1;
  if (params.top_k > 0) {
    depth = DepthReaching(
        row, best, depth, [](float) { return uint64_t{1}; },
        [&](uint64_t) { return static_cast<uint64_t>(params.top_k); });
  }
  if (params.top_p < 1) {
    depth = DepthReaching(
        row, best, depth, [&](float score) { return static_cast<uint64_t>(expf(score - best) * 0x1p40f); },
        [&](uint64_t total) { return static_cast<uint64_t>(static_cast<double>(total) * params.top_p); });
  }
  const float lowest = best - static_cast<float>(depth + 1) * kDepthUnit;
  return params.min_p > 0 ? fmaxf(lowest, best + logf(params.min_p)) : lowest;
}

}  // namespace mekong::kernels
