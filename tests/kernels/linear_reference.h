// What the tests of Linear and Experts share.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "tests/kernels/op_test.h"
#include "tests/kernels/random_rows.h"

namespace mekong::kernels {

using PhaseAndFormat = std::tuple<Phase, WeightFormat>;

inline constexpr WeightFormat kQ4KFormat = {Codes::kInt4, Scaling::kNestedMin32};
inline constexpr WeightFormat kQ6KFormat = {Codes::kInt6, Scaling::kNested16};

// For what does not depend on how codes and scales are decoded.
inline auto PhasesAndFormats() {
  return testing::Combine(testing::Values(Phase::kPrefill, Phase::kDecode),
                          testing::Values(kBf16Format, kFp8Format, kQ4KFormat));
}

inline auto PhasesAndIntegerFormats() {
  return testing::Combine(testing::Values(Phase::kPrefill, Phase::kDecode),
                          testing::ValuesIn(kIntegerFormats));
}

inline std::string PhaseAndFormatName(const testing::TestParamInfo<PhaseAndFormat>& info) {
  return std::string(std::get<0>(info.param) == Phase::kPrefill ? "Prefill" : "Decode") +
         FormatName(std::get<1>(info.param));
}

inline double ReferenceSigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Whether a product by this weight first rounds its inputs to FP8, as Hopper's tensor cores need.
inline bool RoundsInputs(const Device& device, Phase phase, const TestWeight& weight) {
  return phase == Phase::kPrefill && weight.weight.shape.format == kFp8Format &&
         device.Name().find("sm_90a") != std::string::npos;
}

// Of fp32 sums near 1. FP8 tensor cores cut each of 128 products to about 13 bits below the largest.
inline float SumError(bool rounds_inputs) { return rounds_inputs ? 32 * 0x1p-13f : 2e-4f; }

// One row in E4M3, times the power of two that brings its largest value between 128 and 256.
inline std::vector<float> RoundedToFp8(std::vector<float> row) {
  float largest = 0x1p-100f;
  for (const float value : row) largest = std::max(largest, std::abs(value));
  const int least_exponent = std::ilogb(largest) - 7 - 6;
  for (float& value : row) {
    const float unit = std::ldexp(1.0f, std::max(std::ilogb(value), least_exponent) - 3);
    value = std::nearbyint(value / unit) * unit;
  }
  return row;
}

// The outputs of one matrix of a weight for one row.
inline std::vector<float> ReferenceLinear(const float* row, const TestWeight& weight, bool rounds_inputs,
                                          int matrix = 0) {
  const WeightShape& shape = weight.weight.shape;
  std::vector<float> in(row, row + shape.columns);
  if (rounds_inputs) in = RoundedToFp8(in);
  const auto dot = [&](int output) {
    const float* values = weight.Row(matrix, output);
    double sum = 0;
    for (int column = 0; column < shape.columns; ++column) sum += double{in[column]} * values[column];
    return sum;
  };
  std::vector<float> out(shape.outputs());
  for (int i = 0; i < shape.outputs(); ++i) {
    const double sum = dot(i);
    out[i] = shape.swiglu ? sum * ReferenceSigmoid(sum) * dot(shape.outputs() + i) : sum;
  }
  return out;
}

// What an integer weight may do to a row: the mean square error of each value in 8 bits, with a scale for
// each 32 that wastes at most one of them.
inline std::vector<float> InputVariances(const float* row, const TestWeight& weight) {
  std::vector<float> variances(weight.weight.shape.columns);
  for (size_t first = 0; weight.weight.shape.format.integer() && first < variances.size(); first += 32) {
    const auto [least, most] = std::minmax_element(row + first, row + first + 32);
    const float step = std::max(-*least, *most) / 63.5f;
    std::fill_n(&variances[first], 32, step * step / 12);
  }
  return variances;
}

// The mean square error of each of ReferenceLinear's outputs, if the inputs have such errors and an integer
// weight is rounded to bf16.
inline std::vector<float> OutputVariances(const float* row, const std::vector<float>& of_inputs,
                                          const TestWeight& weight, int matrix = 0) {
  const WeightShape& shape = weight.weight.shape;
  const double of_weights = shape.format.integer() ? 0x1p-14 / 12 : 0;
  const auto dot = [&](int output) {
    const float* values = weight.Row(matrix, output);
    double sum = 0, variance = 0;
    for (int i = 0; i < shape.columns; ++i) {
      sum += row[i] * values[i];
      variance += values[i] * values[i] * (of_inputs[i] + of_weights * row[i] * row[i]);
    }
    return std::pair(sum, variance);
  };
  std::vector<float> out(shape.outputs());
  for (int i = 0; i < shape.outputs(); ++i) {
    const auto [sum, variance] = dot(i);
    out[i] = variance;
    if (!shape.swiglu) continue;
    constexpr double kSteepestSilu = 1.1;
    const auto [value, of_value] = dot(shape.outputs() + i);
    const double gate = sum * ReferenceSigmoid(sum), of_gate = kSteepestSilu * kSteepestSilu * variance;
    // The product of two errors has long tails, so it counts as if one were at six deviations.
    out[i] = gate * gate * of_value + of_gate * (value * value + 36 * of_value);
  }
  return out;
}

}  // namespace mekong::kernels
