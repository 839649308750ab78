// The one multiplication by integer weights.
#pragma once

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "kernels/cpu/rounded_rows.h"
#include "kernels/types.h"
#include "kernels/weight_format.h"

namespace mekong::kernels::cpu {

// sums = in * panel. Dot products within a group are exact, and groups are added in a fixed order, so a row's
// bits do not depend on the other rows.
struct IntegerProduct {
  Rounding rounding;
  WeightFormat format;
  int columns;                    // not 0
  Matrix<const RoundedSlice> in;  // [slices, rows]
  const std::byte* panel;
  Stream stream;
  float* sums;  // [rows, kPanelWidth]
};

// Calls `done` for some rows at a time, as their sums are complete.
void MultiplyIntegers(const IntegerProduct& product, absl::FunctionRef<void(int first, int count)> done);

}  // namespace mekong::kernels::cpu
