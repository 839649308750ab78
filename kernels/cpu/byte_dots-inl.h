// Exact dot products of unsigned levels and signed inputs, with whatever instructions there are.
#if defined(MEKONG_KERNELS_CPU_BYTE_DOTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEKONG_KERNELS_CPU_BYTE_DOTS_INL_H
#undef MEKONG_KERNELS_CPU_BYTE_DOTS_INL_H
#else
#define MEKONG_KERNELS_CPU_BYTE_DOTS_INL_H
#endif

#include <cstdint>

#include "kernels/cpu/vectors-inl.h"

// Whether one instruction adds four products of bytes to a sum.
#undef MEKONG_HAS_DOTS
#define MEKONG_HAS_DOTS ((HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL) || HWY_TARGET == HWY_NEON_BF16)

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE {

inline constexpr bool kHasDots = MEKONG_HAS_DOTS;

inline constexpr hn::ScalableTag<uint8_t> kU8;
inline constexpr hn::ScalableTag<int8_t> kI8;
inline constexpr hn::ScalableTag<int16_t> kI16;
inline constexpr hn::ScalableTag<int32_t> kI32;
using Bytes = hn::Vec<decltype(kU8)>;
using SignedBytes = hn::Vec<decltype(kI8)>;
using Ints = hn::Vec<decltype(kI32)>;

HWY_INLINE SignedBytes SplatQuad(const int8_t* values) {
  float word;
  hwy::CopyBytes<sizeof(word)>(values, &word);
  return hn::BitCast(kI8, Splat(word));
}

#if MEKONG_HAS_DOTS

// For a vector of outputs, over an even number of quads, at most eight. Start and Sum both take the product
// of the inputs with minus the middle level.
template <int kLevelBits, bool kInLoop>
class Dots {
 public:
  HWY_INLINE Dots() {}  // NOLINT(modernize-use-equals-default): that would lack the target's attributes
  HWY_INLINE void Start(Ints start) { sum_ = start; }
  HWY_INLINE void Add(Bytes levels, SignedBytes values, bool /*second*/) {
#if HWY_ARCH_X86
    // With the intrinsic, GCC copies each sum twice on every trip.
    if constexpr (kInLoop) {
      asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum_.raw) : "v"(levels.raw), "v"(values.raw));
      return;
    }
#endif
    sum_ = hn::SumOfMulQuadAccumulate(kI32, levels, values, sum_);
  }
  HWY_INLINE Ints Sum(Ints /*start*/) const { return sum_; }

 private:
  Ints sum_;
};

#else

// Pairs of products are summed in 16 bits for as long as they cannot overflow: a whole group with levels of 4
// bits, and two quads with up to 6. Levels of 8 bits would at once, so their middle is taken off first, and
// their signs move to the inputs.
template <int kLevelBits, bool kInLoop>
class Dots {
 public:
  HWY_INLINE Dots() {}  // NOLINT(modernize-use-equals-default): that would lack the target's attributes
  HWY_INLINE void Start(Ints /*start*/) {
    pairs_ = hn::Zero(kI16);
    sum_ = hn::Zero(kI32);
  }
  HWY_INLINE void Add(Bytes levels, SignedBytes values, bool second) {
    if constexpr (kLevelBits == 8) {
      const auto centred = hn::BitCast(kI8, levels ^ hn::Set(kU8, 0x80));
      levels = hn::BitCast(kU8, hn::Abs(centred));
      values = hn::IfNegativeThenNegOrUndefIfZero(centred, values);
    }
    pairs_ += hn::SatWidenMulPairwiseAdd(kI16, levels, values);
    if (kLevelBits == 8 || (kLevelBits > 4 && second)) {
      sum_ += Widened();
      pairs_ = hn::Zero(kI16);
    }
  }
  HWY_INLINE Ints Sum(Ints start) const {
    return kLevelBits == 8 ? sum_ : start + (kLevelBits == 4 ? Widened() : sum_);
  }

 private:
  HWY_INLINE Ints Widened() const { return hn::WidenMulPairwiseAdd(kI32, pairs_, hn::Set(kI16, 1)); }

  hn::Vec<decltype(kI16)> pairs_;
  Ints sum_;
};

#endif

}  // namespace mekong::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
