#include "tests/benchmarks/byte_peak.h"

#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tests/benchmarks/byte_peak.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "kernels/cpu/byte_dots-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::benchmarks::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Without a dot product, pairs are multiplied and then summed in 16 bits.
double MultiplyBytes(float seed) {
  constexpr bool kDots = kernels::cpu::HWY_NAMESPACE::kHasDots;
  constexpr hn::ScalableTag<std::conditional_t<kDots, int32_t, int16_t>> kSums;
  constexpr hn::ScalableTag<uint8_t> kU8;
  constexpr int kChains = 12, kRounds = 1 << 16, kSteps = 8;
  const auto factor = hn::Set(hn::ScalableTag<int8_t>(), seed);
  const auto add = [&](auto sum) HWY_ATTR {
    if constexpr (kDots) {
      return hn::SumOfMulQuadAccumulate(hn::DFromV<decltype(sum)>(), hn::BitCast(kU8, factor), factor, sum);
    } else {
      return sum + hn::SatWidenMulPairwiseAdd(hn::DFromV<decltype(sum)>(), hn::BitCast(kU8, sum), factor);
    }
  };
  hn::Vec<decltype(kSums)> sums[kChains];
  HWY_UNROLL(24) for (int i = 0; i < kChains; ++i) sums[i] = hn::Set(kSums, seed + i);
  for (int round = 0; round < kRounds; ++round) {
    HWY_UNROLL(96) for (int i = 0; i < kSteps * kChains; ++i) sums[i % kChains] = add(sums[i % kChains]);
  }
  HWY_UNROLL(24) for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  hwy::PreventElision(hn::ReduceSum(kSums, sums[0]));
  return 2.0 * kRounds * kSteps * kChains * hn::MaxLanes(kU8);
}

}  // namespace
}  // namespace mekong::benchmarks::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::benchmarks {

HWY_EXPORT(MultiplyBytes);

double MultiplyBytesInRegisters(float seed) { return HWY_DYNAMIC_DISPATCH(MultiplyBytes)(seed); }

}  // namespace mekong::benchmarks
#endif
