// The forms in which weights stay in memory. Every stored format turns into one of them without loss.
#pragma once

#include <cstdint>

#include "kernels/types.h"

namespace mekong::kernels {

// A row's scales are kept for blocks of so many columns, the last of which may be half full.
inline constexpr int kScaleBlock = 128;

// What is kept of each weight. Integer codes are unsigned.
enum class Codes : uint8_t {
  kBf16,
  kFp8,  // E4M3
  kInt4,
  kInt5,
  kInt6,
  kInt8,
  kTable4,  // 4 bits that choose one of 16 uneven levels of 8 bits
};

// How the 32-bit words of a block give the scales of its groups of columns. Halves and bytes count from the
// low end of the first word. Where no zero is given, it is the middle level.
enum class Scaling : uint8_t {
  kNone,
  kFloat128,      // one float
  kZeroPoint128,  // one float whose lowest byte is the zero instead
  kZeroPoint32,   // four such
  kHalf32,        // four fp16
  kBfloat32,      // four bf16
  kHalfMin32,     // four fp16, then four fp16 biases; the zero is 0
  kNested32,      // a word with an fp16, then four signed bytes that multiply it
  kNested16,      // likewise with eight bytes
  kNestedMin32,   // two fp16, four bytes that multiply the first into scales, and four that multiply the
                  // second into biases; the zero is 0
};

struct WeightFormat {
  Codes codes = Codes::kBf16;
  Scaling scaling = Scaling::kNone;

  constexpr bool operator==(const WeightFormat&) const = default;

  MEKONG_HOST_DEVICE constexpr bool integer() const { return codes != Codes::kBf16 && codes != Codes::kFp8; }
  MEKONG_HOST_DEVICE constexpr int bits() const {
    constexpr int kBits[] = {16, 8, 4, 5, 6, 8, 4};
    return kBits[static_cast<int>(codes)];
  }
  // The columns that share a scale.
  MEKONG_HOST_DEVICE constexpr int group() const {
    return scaling <= Scaling::kZeroPoint128 ? kScaleBlock : scaling == Scaling::kNested16 ? 16 : 32;
  }
  // For each row and block.
  MEKONG_HOST_DEVICE constexpr int scale_words() const {
    constexpr int kWords[] = {0, 1, 1, 4, 2, 2, 4, 2, 3, 3};
    return kWords[static_cast<int>(scaling)];
  }
};

inline constexpr WeightFormat kBf16Format = {};
inline constexpr WeightFormat kFp8Format = {Codes::kFp8, Scaling::kFloat128};

// The other pairs that every backend takes.
inline constexpr WeightFormat kIntegerFormats[] = {
    {Codes::kInt4, Scaling::kHalf32},        // Q4_0; symmetric GPTQ in groups of 32 or 64
    {Codes::kInt4, Scaling::kBfloat32},      // compressed-tensors, likewise
    {Codes::kInt4, Scaling::kZeroPoint128},  // GPTQ, AWQ and compressed-tensors, in groups of 128 or more
    {Codes::kInt4, Scaling::kZeroPoint32},   // the rest of those three
    {Codes::kInt4, Scaling::kHalfMin32},     // Q4_1
    {Codes::kInt4, Scaling::kNestedMin32},   // Q4_K
    {Codes::kTable4, Scaling::kHalf32},      // IQ4_NL
    {Codes::kTable4, Scaling::kNested32},    // IQ4_XS
    {Codes::kInt5, Scaling::kHalf32},        // Q5_0
    {Codes::kInt5, Scaling::kHalfMin32},     // Q5_1
    {Codes::kInt5, Scaling::kNestedMin32},   // Q5_K
    {Codes::kInt6, Scaling::kNested16},      // Q6_K
    {Codes::kInt8, Scaling::kHalf32},        // Q8_0
    {Codes::kInt8, Scaling::kZeroPoint128},  // 8-bit GPTQ and compressed-tensors, in groups of 128 or more
    {Codes::kInt8, Scaling::kZeroPoint32},   // the rest of those two
};

// The levels of Codes::kTable4, eight to a number, lowest byte first.
inline constexpr uint64_t kLowTableLevels = 0x766a5d4f3f2d1801, kHighTableLevels = 0xf1d9c5b5a6998d81;

MEKONG_HOST_DEVICE constexpr int LevelOf(Codes codes, int code) {
  if (codes != Codes::kTable4) return code;
  return (code < 8 ? kLowTableLevels : kHighTableLevels) >> code % 8 * 8 & 0xff;
}

MEKONG_HOST_DEVICE constexpr int MiddleLevel(Codes codes) {
  return codes == Codes::kTable4 ? 128 : 1 << (WeightFormat{codes}.bits() - 1);
}

// Of finite values.
MEKONG_HOST_DEVICE inline float HalfToFloat(uint16_t bits) {
  const uint32_t rest = bits & 0x7fff;
  const float magnitude = rest < 0x400 ? rest * 0x1p-24f : BitCast<float>((rest << 13) + ((127 - 15) << 23));
  return bits & 0x8000 ? -magnitude : magnitude;
}

// An integer code stands for scale * (level - zero) + bias. The product is exact in fp32.
struct GroupScale {
  float scale;
  int zero;
  float bias = 0;

  MEKONG_HOST_DEVICE float operator()(int level) const { return scale * (level - zero) + bias; }
};

// Of the `group`th group of a block, whose words are `stride` apart.
MEKONG_HOST_DEVICE inline GroupScale ScaleOf(WeightFormat format, const uint32_t* words, int group,
                                             int stride = 1) {
  const auto half = [&](int i) { return static_cast<uint16_t>(words[i / 2 * stride] >> i % 2 * 16); };
  const auto byte = [&](int i) { return static_cast<int8_t>(words[i / 4 * stride] >> i % 4 * 8); };
  const int middle = MiddleLevel(format.codes);
  switch (format.scaling) {
    case Scaling::kZeroPoint128:
    case Scaling::kZeroPoint32:
      return {BitCast<float>(words[group * stride] & ~0xffu), static_cast<int>(words[group * stride] & 0xff)};
    case Scaling::kHalf32:
      return {HalfToFloat(half(group)), middle};
    case Scaling::kBfloat32:
      return {ToFloat(Bf16{half(group)}), middle};
    case Scaling::kHalfMin32:
      return {HalfToFloat(half(group)), 0, HalfToFloat(half(4 + group))};
    case Scaling::kNested32:
    case Scaling::kNested16:
      return {HalfToFloat(half(0)) * byte(4 + group), middle};
    case Scaling::kNestedMin32:
      return {HalfToFloat(half(0)) * byte(4 + group), 0, HalfToFloat(half(1)) * byte(8 + group)};
    default:
      return {BitCast<float>(words[0]), 0};
  }
}

}  // namespace mekong::kernels
