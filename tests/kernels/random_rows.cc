#include "tests/kernels/random_rows.h"

#include <algorithm>
#include <cmath>

namespace mekong::kernels {
namespace {

float DecodeE4m3(uint8_t code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const float magnitude = exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10);
  return code & 0x80 ? -magnitude : magnitude;
}

// Every code but NaN is as likely. As in real weights, though, most columns have no denormal code.
uint8_t RandomE4m3(int64_t index, std::mt19937& random) {
  const int least = index % 16 == 0 || index % 16 == 7 ? 0 : 8;
  const int magnitude = least + random() % (127 - least);
  return magnitude | (random() & 0x80);
}

// Fills the zeroed words of one block.
void RandomScales(WeightFormat format, float deviation, std::mt19937& random, uint32_t* words) {
  const int middle = MiddleLevel(format.codes), groups = kScaleBlock / format.group();
  const float scale = deviation * std::sqrt(3.0f) / middle;  // evenly spread levels then have the deviation
  const auto near = [&](float value) { return value * std::uniform_real_distribution(0.5f, 1.5f)(random); };
  const auto any_sign = [&](float value) { return random() % 2 ? near(value) : near(-value); };
  const auto between = [&](int least, int most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  const auto set_bits = [&](int i, uint32_t bits) { words[i / 2] |= bits << i % 2 * 16; };
  const auto set_half = [&](int i, float value) { set_bits(i, BitCast<uint16_t>(_Float16(value))); };
  const auto set_byte = [&](int i, int value) { words[i / 4] |= (value & 0xffu) << i % 4 * 8; };

  for (int group = 0; group < groups; ++group) {
    switch (format.scaling) {
      case Scaling::kZeroPoint128:
      case Scaling::kZeroPoint32:
        // GPTQ's zeros reach one past the highest level.
        words[group] = BitCast<uint32_t>(near(scale * 0.7f)) & ~0xffu;
        set_byte(4 * group, between(0, std::min(2 * middle, 255)));
        break;
      case Scaling::kHalf32:
        set_half(group, any_sign(scale));
        break;
      case Scaling::kBfloat32:
        set_bits(group, ToBf16(any_sign(scale)).bits);
        break;
      case Scaling::kHalfMin32:
        set_half(group, near(scale));
        set_half(4 + group, near(-scale * middle));
        break;
      case Scaling::kNested32:
        if (group == 0) set_half(0, any_sign(scale / 18));
        set_byte(4 + group, between(-32, 31));
        break;
      case Scaling::kNested16:
        if (group == 0) set_half(0, any_sign(scale / 74));
        set_byte(4 + group, between(-128, 127));
        break;
      case Scaling::kNestedMin32:
        if (group == 0) set_half(0, near(scale / 56));
        if (group == 0) set_half(1, near(-scale * middle / 56));
        set_byte(4 + group, between(0, 63));
        set_byte(8 + group, between(0, 63));
        break;
      default:  // FP8 codes have a deviation near 100
        words[0] = BitCast<uint32_t>(near(deviation / 100));
    }
  }
}

}  // namespace

std::string FormatName(WeightFormat format) {
  constexpr const char* kCodes[] = {"Bf16", "Fp8", "Int4", "Int5", "Int6", "Int8", "Table4"};
  constexpr const char* kScalings[] = {"",         "",          "ZeroPoint128", "ZeroPoint32", "Half32",
                                       "Bfloat32", "HalfMin32", "Nested32",     "Nested16",    "NestedMin32"};
  return std::string(kCodes[static_cast<int>(format.codes)]) + kScalings[static_cast<int>(format.scaling)];
}

RandomRows::RandomRows(WeightFormat format, int rows, int columns, std::mt19937& random)
    : shape_{.rows = rows, .columns = columns, .format = format},
      scales_(int64_t{rows} * shape_.scale_words()) {
  const int64_t count = int64_t{rows} * columns;
  const float deviation = 1 / std::sqrt(std::max(columns, 1));
  std::normal_distribution<float> normal(0, deviation);
  for (int64_t i = 0; i < count; ++i) {
    if (format == kBf16Format) {
      bf16_.push_back(ToBf16(normal(random)));
    } else {
      codes_.push_back(format.integer() ? random() % (1 << format.bits()) : RandomE4m3(i, random));
    }
  }
  for (size_t i = 0; i < scales_.size(); i += format.scale_words()) {
    RandomScales(format, deviation, random, &scales_[i]);
  }
}

std::vector<float> RandomRows::Values() const {
  const WeightFormat format = shape_.format;
  std::vector<float> values(bf16_.size());
  std::ranges::transform(bf16_, values.begin(), ToFloat);
  for (size_t i = 0; i < codes_.size(); ++i) {
    const int64_t row = i / shape_.columns, column = i % shape_.columns;
    const uint32_t* words =
        &scales_[row * shape_.scale_words() + column / kScaleBlock * format.scale_words()];
    const GroupScale scale = ScaleOf(format, words, column % kScaleBlock / format.group());
    values.push_back(format.integer() ? scale(LevelOf(format.codes, codes_[i]))
                                      : scale.scale * DecodeE4m3(codes_[i]));
  }
  return values;
}

WeightRows RandomRows::For(WeightRows place, int first) const {
  const int64_t skipped = int64_t{first} * shape_.columns;
  place.values = codes_.empty() ? static_cast<const void*>(bf16_.data() + skipped) : codes_.data() + skipped;
  place.scales = scales_.data() + int64_t{first} * shape_.scale_words();
  return place;
}

}  // namespace mekong::kernels
