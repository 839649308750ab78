// Random rows in any weight format, for tests and benchmarks.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "kernels/weight.h"

namespace mekong::kernels {

// Such as Bf16, Fp8 or Int4NestedMin32.
std::string FormatName(WeightFormat format);

class RandomRows {
 public:
  // Values have a deviation near columns^-0.5. Every code occurs, and so do negative and denormal scales.
  RandomRows(WeightFormat format, int rows, int columns, std::mt19937& random);

  // What they stand for: [rows, columns].
  std::vector<float> Values() const;
  // `place` with these rows from `first` on.
  WeightRows For(WeightRows place, int first = 0) const;

 private:
  WeightShape shape_;
  std::vector<Bf16> bf16_;
  std::vector<uint8_t> codes_;
  std::vector<uint32_t> scales_;
};

}  // namespace mekong::kernels
