#include "kernels/cpu/rounded_rows.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/rounded_rows.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr float kLargestValue = 127;

// NaN counts as largest.
HWY_INLINE float LargestMagnitude(const Bf16* group) {
  constexpr hn::ScalableTag<uint16_t> kU16;
  auto largest = hn::Zero(kU16);
  HWY_UNROLL(4) for (int i = 0; i < kGroupColumns; i += 2 * kLanes) {
    largest = hn::Max(largest, hn::LoadU(kU16, &group[i].bits) & hn::Set(kU16, 0x7fff));
  }
  return ToFloat({hn::ReduceMax(kU16, largest)});
}

HWY_INLINE float ScaleFor(float largest, bool power_of_two) {
  // Between these, neither a scale's inverse nor its carrier overflows.
  constexpr float kLeast = 0x1p-100f, kMost = 0x1p100f;
  if (!(largest < kMost)) return NAN;
  const float scale = std::max(largest, kLeast) / kLargestValue;
  constexpr uint32_t kMantissa = (1 << 23) - 1;
  return power_of_two ? BitCast<float>((BitCast<uint32_t>(scale) + kMantissa) & ~kMantissa) : scale;
}

HWY_INLINE void RoundGroup(const Bf16* group, float scale, int8_t* to) {
  constexpr hn::Rebind<int8_t, hn::ScalableTag<float>> kI8;
  const Floats inverse = Splat(1 / scale);
  HWY_UNROLL(8) for (int i = 0; i < kGroupColumns; i += kLanes) {
    hn::StoreU(hn::DemoteTo(kI8, hn::NearestInt(Get(group + i) * inverse)), kI8, to + i);
  }
}

void AddSums(WeightFormat format, int columns, RoundedSlice& slice) {
  constexpr hn::ScalableTag<int8_t> kI8;
  constexpr hn::ScalableTag<int64_t> kI64;
  int64_t of_eight[kSliceColumns / 8];
  for (int i = 0; i < columns; i += 4 * kLanes) {
    hn::StoreU(hn::SumsOf8(hn::LoadU(kI8, slice.values + i)), kI64, of_eight + i / 8);
  }
  const int middle = MiddleLevel(format.codes), weight_group = format.group();
  for (int group = 0; group < columns / kGroupColumns; ++group) {
    const int64_t* parts = of_eight + 4 * group;
    const int low = parts[0] + parts[1], high = parts[2] + parts[3];
    if (weight_group < kGroupColumns) {
      slice.starts[2 * group] = -middle * low;
      slice.starts[2 * group + 1] = -middle * high;
    } else {
      slice.starts[group] = -middle * (low + high);
    }
    const float sum = slice.scales[group] * (low + high);
    if (weight_group == kScaleBlock) {
      slice.sums[group / 4] = group % 4 == 0 ? sum : slice.sums[group / 4] + sum;
    } else {
      slice.sums[group] = sum;
    }
  }
}

void RoundSlices(Matrix<const Bf16> in, WeightFormat format, Phase phase, Matrix<RoundedSlice> out) {
  const bool power_of_two = ScalesByPowersOfTwo(format, phase);
  for (int row = 0; row < in.rows; ++row) {
    for (int first = 0; first < in.columns; first += kSliceColumns) {
      const int columns = std::min(kSliceColumns, in.columns - first), groups = columns / kGroupColumns;
      const Bf16* from = in[row] + first;
      RoundedSlice& slice = out[first / kSliceColumns][row];
      for (int group = 0; group < groups; ++group) {
        slice.scales[group] = ScaleFor(LargestMagnitude(from + group * kGroupColumns), power_of_two);
        slice.carriers[group] = kCarrier * slice.scales[group];
      }
      for (int group = 0; group < groups; ++group) {
        RoundGroup(from + group * kGroupColumns, slice.scales[group], slice.values + group * kGroupColumns);
      }
      AddSums(format, columns, slice);
    }
  }
}

}  // namespace
}  // namespace mekong::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::kernels::cpu {

HWY_EXPORT(RoundSlices);

void RoundRows(Matrix<const Bf16> in, WeightFormat format, Phase phase, Matrix<RoundedSlice> out) {
  HWY_DYNAMIC_DISPATCH(RoundSlices)(in, format, phase, out);
}

}  // namespace mekong::kernels::cpu
#endif
