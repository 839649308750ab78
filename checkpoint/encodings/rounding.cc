#include "checkpoint/encodings/rounding.h"

#include <algorithm>
#include <array>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "checkpoint/encodings/rounding.cc"
#include "hwy/foreach_target.h"
// It must come second.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::checkpoint::HWY_NAMESPACE {
namespace {

// Nothing here is fused or summed across lanes, so all targets give the same bits.
namespace hn = hwy::HWY_NAMESPACE;
using kernels::Codes;
using kernels::kScaleBlock;

constexpr hn::CappedTag<float, 16> kFloats;
constexpr hn::RebindToSigned<decltype(kFloats)> kIntegers;
constexpr hn::Rebind<uint8_t, decltype(kFloats)> kBytes;
constexpr int kLanes = hn::MaxLanes(kFloats);
using Floats = hn::Vec<decltype(kFloats)>;
using Integers = hn::Vec<decltype(kIntegers)>;

// The value of largest magnitude; NaN if any is not finite.
HWY_INLINE float Extreme(const float* values, int count) {
  Floats low = Zero(kFloats), high = low;
  auto finite = IsFinite(low);
  for (int i = 0; i < count; i += kLanes) {
    const Floats some = LoadU(kFloats, values + i);
    low = Min(low, some), high = Max(high, some), finite = And(finite, IsFinite(some));
  }
  if (!AllTrue(kFloats, finite)) return NAN;
  const float lowest = ReduceMin(kFloats, low), highest = ReduceMax(kFloats, high);
  return highest >= -lowest ? highest + 0.0f : lowest;
}

// Of 0 where nothing is to be gained from more.
HWY_INLINE float Inverse(float scale) { return std::abs(scale) > 0x1p-100f ? 1 / scale : 0; }

HWY_INLINE void StoreCodes(Integers codes, uint8_t* out) { StoreU(DemoteTo(kBytes, codes), kBytes, out); }

// The levels of some codes, counted from the middle.
template <Codes kCodes>
struct Levels {
  static constexpr int kMiddle = kernels::MiddleLevel(kCodes);
  static constexpr float kLowest = kernels::LevelOf(kCodes, 0) - kMiddle;
  static constexpr float kHighest =
      kernels::LevelOf(kCodes, (1 << kernels::WeightFormat{kCodes}.bits()) - 1) - kMiddle;

  static HWY_INLINE Integers NearestCode(Floats x) {
    x = Min(Max(x, Set(kFloats, kLowest)), Set(kFloats, kHighest));
    if (kCodes != Codes::kTable4) return ConvertInRangeTo(kIntegers, x + Set(kFloats, kMiddle + 0.5f));
    // A cubic that reaches each code within an eighth of a step of where it becomes the nearest.
    Floats code = Set(kFloats, -1.4931275e-6f);
    for (const float term : {-1.2030665e-5f, 0.08174241f, 8.403888f}) code = code * x + Set(kFloats, term);
    return ConvertInRangeTo(kIntegers, code);
  }

  static HWY_INLINE Floats NearestLevel(Floats x) {
    Integers level = NearestCode(x);
    if (kCodes == Codes::kTable4) {
      const hn::Repartition<uint64_t, decltype(kFloats)> words;
      const auto table = Dup128VecFromValues(words, kernels::kLowTableLevels, kernels::kHighTableLevels);
      level = And(TableLookupBytes(table, level), Set(kIntegers, 0xff));
    }
    return ConvertTo(kFloats, level - Set(kIntegers, kMiddle));
  }

  static HWY_INLINE void Round(const float* values, int count, float scale, uint8_t* codes) {
    const Floats inverse = Set(kFloats, Inverse(scale));
    for (int i = 0; i < count; i += kLanes)
      StoreCodes(NearestCode(LoadU(kFloats, values + i) * inverse), codes + i);
  }

  // Each lane puts the extreme near one end of the levels, rounds the group so, and fits a scale to those
  // levels by least squares. The fit that leaves the least error wins.
  static HWY_INLINE float BestScale(const float* values, int count) {
    const float extreme = Extreme(values, count);
    if (kCodes == Codes::kInt8 || Inverse(extreme) == 0) return extreme / kLowest;
    constexpr int kTries = 16;
    static constexpr auto kPlaces = [] {
      constexpr float kStep = kCodes == Codes::kTable4 ? 4.0f : 0.3f;
      std::array<float, kTries> places;
      for (int i = 0; i < kTries / 2; ++i) {
        places[i] = kLowest + (i - 3) * kStep;
        places[kTries / 2 + i] = kHighest - (i - 3) * kStep;
      }
      return places;
    }();
    float best = 0, best_gain = -1;
    for (int first = 0; first < kTries; first += kLanes) {
      const Floats inverse = LoadU(kFloats, &kPlaces[first]) * Set(kFloats, 1 / extreme);
      Floats cross = Zero(kFloats), squares = cross;
      for (int i = 0; i < count; ++i) {
        const Floats value = Set(kFloats, values[i]), level = NearestLevel(value * inverse);
        cross += level * value;
        squares += level * level;
      }
      const Floats scales = cross / squares, gains = scales * cross, gain = MaxOfLanes(kFloats, gains);
      if (GetLane(gain) <= best_gain) continue;
      best = ReduceSum(kFloats, IfThenElseZero(SetOnlyFirst(gains == gain), scales));
      best_gain = GetLane(gain);
    }
    return best;
  }
};

template <Codes kCodes>
void RoundGroups(const float* values, int columns, uint8_t* codes, uint32_t* words) {
  for (int first = 0; first < columns; first += 32) {
    const uint16_t scale = ToHalf(Levels<kCodes>::BestScale(values + first, 32));
    SetHalf(words, first / 32, scale);
    Levels<kCodes>::Round(values + first, 32, kernels::HalfToFloat(scale), codes + first);
  }
}

void RoundNestedBlock(const float* values, int columns, uint8_t* codes, uint32_t* words) {
  using Six = Levels<Codes::kInt6>;
  constexpr int kGroup = 16;
  const uint16_t unit_bits = ToHalf(std::abs(Extreme(values, columns)) / (-Six::kLowest * 120));
  const float unit = kernels::HalfToFloat(unit_bits);
  SetHalf(words, 0, unit_bits);
  for (int first = 0; first < columns; first += kGroup) {
    const float wanted = Six::BestScale(values + first, kGroup) * Inverse(unit);
    const int multiple = std::isnan(wanted) ? 0 : std::lrint(std::clamp(wanted, -127.0f, 127.0f));
    SetByte(words, 4 + first / kGroup, multiple);
    Six::Round(values + first, kGroup, unit * multiple, codes + first);
  }
}

void RoundFp8Block(const float* values, uint8_t* codes, uint32_t* word) {
  constexpr float kLargest = 448, kSmallestNormal = 0x1p-6f;
  const float scale = std::abs(Extreme(values, kScaleBlock)) / kLargest;
  *word = kernels::BitCast<uint32_t>(scale);
  for (int i = 0; i < kScaleBlock; i += kLanes) {
    const Floats x = LoadU(kFloats, values + i) * Set(kFloats, Inverse(scale));
    const Integers bits = BitCast(kIntegers, Abs(x)), odd = And(hn::ShiftRight<20>(bits), Set(kIntegers, 1));
    const Integers normal = hn::ShiftRight<20>(bits + odd + Set(kIntegers, 0x7ffff - (120 << 23)));
    const Integers subnormal = NearestInt(Abs(x) * Set(kFloats, 8 / kSmallestNormal));
    const auto small = RebindMask(kIntegers, Abs(x) < Set(kFloats, kSmallestNormal));
    const Integers sign = And(hn::ShiftRight<24>(BitCast(kIntegers, x)), Set(kIntegers, 0x80));
    StoreCodes(Or(IfThenElse(small, subnormal, normal), sign), codes + i);
  }
}

void RoundRow(kernels::WeightFormat format, const float* values, int columns, uint8_t* codes,
              uint32_t* words) {
  if (format.codes == Codes::kTable4) return RoundGroups<Codes::kTable4>(values, columns, codes, words);
  if (format.codes == Codes::kInt5) return RoundGroups<Codes::kInt5>(values, columns, codes, words);
  if (format.codes == Codes::kInt8) return RoundGroups<Codes::kInt8>(values, columns, codes, words);
  for (int first = 0; first < columns; first += kScaleBlock, words += format.scale_words()) {
    if (format.codes == Codes::kFp8) {
      RoundFp8Block(values + first, codes + first, words);
    } else {
      RoundNestedBlock(values + first, std::min(kScaleBlock, columns - first), codes + first, words);
    }
  }
}

}  // namespace
}  // namespace mekong::checkpoint::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::checkpoint {

HWY_EXPORT(RoundRow);

void RoundRows(kernels::Matrix<const float> values, const CodedRows& out) {
  for (int row = 0; row < values.rows; ++row) {
    HWY_DYNAMIC_DISPATCH(RoundRow)(out.format, values[row], values.columns, out.codes[row], out.scales[row]);
  }
}

}  // namespace mekong::checkpoint
#endif
