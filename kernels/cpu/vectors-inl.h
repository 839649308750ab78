// Small helpers over Highway's vectors. Like every Highway file, it is compiled once for each instruction
// set.
#if defined(MEKONG_KERNELS_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEKONG_KERNELS_CPU_VECTORS_INL_H
#undef MEKONG_KERNELS_CPU_VECTORS_INL_H
#else
#define MEKONG_KERNELS_CPU_VECTORS_INL_H
#endif

#include <cmath>
#include <numbers>
#include <type_traits>

#include "hwy/contrib/math/fast_math-inl.h"
#include "hwy/highway.h"
#include "kernels/cpu/panel.h"
#include "kernels/types.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<uint32_t> kU32;
inline constexpr hn::Rebind<hwy::bfloat16_t, hn::ScalableTag<float>> kHalfBf16;
inline constexpr int kLanes = hn::MaxLanes(kF32);  // divides 16
using Floats = hn::Vec<decltype(kF32)>;

HWY_INLINE Floats Splat(float value) { return hn::Set(kF32, value); }
HWY_INLINE Floats Get(const float* from) { return hn::LoadU(kF32, from); }
HWY_INLINE Floats Get(const Bf16* from) {
  return hn::PromoteTo(kF32, hn::LoadU(kHalfBf16, reinterpret_cast<const hwy::bfloat16_t*>(from)));
}
HWY_INLINE void Put(Floats values, float* to) { hn::StoreU(values, kF32, to); }
HWY_INLINE void Put(Floats values, Bf16* to) {
  hn::StoreU(hn::DemoteTo(kHalfBf16, values), kHalfBf16, reinterpret_cast<hwy::bfloat16_t*>(to));
}

HWY_INLINE void PrefetchBytes(const void* data, int bytes) {
  for (int i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(static_cast<const std::byte*>(data) + i);
}

// Products take words of 32 bits: two bf16 factors where the processor multiplies those, else one float.
using Factor = std::conditional_t<HWY_NATIVE_DOT_BF16, Bf16, float>;
inline constexpr int kPerWord = HWY_NATIVE_DOT_BF16 ? 2 : 1;

HWY_INLINE Floats MulAddWords(Floats a, Floats b, Floats sum) {
#if HWY_NATIVE_DOT_BF16
  constexpr hn::ScalableTag<hwy::bfloat16_t> kBf16;
  Floats unused = sum;
  return hn::ReorderWidenMulAccumulate(kF32, hn::BitCast(kBf16, a), hn::BitCast(kBf16, b), sum, unused);
#else
  return hn::MulAdd(a, b, sum);
#endif
}

// value * sigmoid(gate), to 3 parts in a million. With e^-gate = 2^whole * 2^rest, adding kRounder leaves the
// biased `whole` in a float's lowest bits. That takes two thirds of the instructions of Highway's FastExp.
HWY_INLINE Floats Gated(Floats value, Floats gate) {
  constexpr float kLargest = 87, kRounder = 0x1.8p23f + 127, kFactor = -std::numbers::log2e_v<float>;
  gate = hn::Max(hn::Min(gate, Splat(kLargest)), Splat(-kLargest));
  const Floats rounded = hn::MulAdd(gate, Splat(kFactor), Splat(kRounder));
  const Floats rest = hn::MulAdd(gate, Splat(kFactor), Splat(kRounder) - rounded);
  Floats power = Splat(0.0095828978f);
  HWY_UNROLL(4)
  for (const float term : {0.05590654f, 0.24024099f, 0.69312418f, 1.0f})
    power = hn::MulAdd(power, rest, Splat(term));
  return value /
         hn::MulAdd(power, hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kU32, rounded))), Splat(1));
}
HWY_INLINE Floats Silu(Floats x) { return Gated(x, x); }

// Here and below, counts are multiples of kLanes.
template <class From, class To>
HWY_INLINE void Convert(const From* from, int count, To* to) {
  for (int i = 0; i < count; i += kLanes) Put(Get(from + i), to + i);
}

template <class From, class To>
HWY_INLINE void Scale(const From* from, int count, float factor, To* to) {
  for (int i = 0; i < count; i += kLanes) Put(Get(from + i) * Splat(factor), to + i);
}

HWY_INLINE float Dot(const float* a, const float* b, int count) {
  Floats sum = Splat(0);
  HWY_UNROLL(8) for (int i = 0; i < count; i += kLanes) sum = hn::MulAdd(Get(a + i), Get(b + i), sum);
  return hn::ReduceSum(kF32, sum);
}

template <class To>
HWY_INLINE void RmsNorm(const float* from, int count, const float* weight, float epsilon, To* to) {
  const Floats factor = Splat(1 / std::sqrt(Dot(from, from, count) / count + epsilon));
  for (int i = 0; i < count; i += kLanes) Put(Get(from + i) * factor * Get(weight + i), to + i);
}

}  // namespace mekong::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
