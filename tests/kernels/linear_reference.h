// What the tests of Linear and Experts share.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <tuple>
#include <vector>

#include "tests/kernels/op_test.h"

namespace mekong::kernels {

using PhaseAndFormat = std::tuple<Phase, WeightFormat>;

inline auto PhasesAndFormats() {
  return testing::Combine(testing::Values(Phase::kPrefill, Phase::kDecode),
                          testing::Values(kBf16Format, kFp8Format));
}

inline std::string PhaseAndFormatName(const testing::TestParamInfo<PhaseAndFormat>& info) {
  return std::string(std::get<0>(info.param) == Phase::kPrefill ? "Prefill" : "Decode") +
         (std::get<1>(info.param) == kFp8Format ? "Fp8" : "Bf16");
}

inline double ReferenceSigmoid(double x) { return 1 / (1 + std::exp(-x)); }

inline bool IsCuda(const Device& device) { return device.Name().find("(sm_") != std::string::npos; }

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

}  // namespace mekong::kernels
