// What the tests of Linear and Experts share.
#pragma once

#include <cmath>
#include <string>
#include <tuple>
#include <vector>

#include "tests/kernels/op_test.h"

namespace mekong::kernels {

using PhaseAndFormat = std::tuple<Phase, WeightFormat>;

inline auto PhasesAndFormats() {
  return testing::Combine(testing::Values(Phase::kPrefill, Phase::kDecode),
                          testing::Values(WeightFormat::kBf16, WeightFormat::kFp8));
}

inline std::string PhaseAndFormatName(const testing::TestParamInfo<PhaseAndFormat>& info) {
  return std::string(std::get<0>(info.param) == Phase::kPrefill ? "Prefill" : "Decode") +
         (std::get<1>(info.param) == WeightFormat::kFp8 ? "Fp8" : "Bf16");
}

inline double ReferenceSigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// The outputs of one matrix of a weight for one row.
inline std::vector<float> ReferenceLinear(const float* in, const TestWeight& weight, int matrix = 0) {
  const WeightShape& shape = weight.weight.shape;
  const auto dot = [&](int row) {
    const float* values = weight.Row(matrix, row);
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
