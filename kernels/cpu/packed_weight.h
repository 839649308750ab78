// The CPU's layout of a Weight: each matrix is a run of panels, so that a product reads it as one stream.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/integer_panel.h"
#include "kernels/cpu/panel.h"
#include "kernels/types.h"
#include "kernels/weight.h"

namespace mekong::kernels::cpu {

// A SwiGLU's panel has the gates of its outputs in its first half, and their values in its second.
constexpr int OutputsPerPanel(const WeightShape& shape) {
  return shape.swiglu ? kPanelWidth / 2 : kPanelWidth;
}

constexpr int PanelsPerMatrix(const WeightShape& shape) {
  return DivideUp(shape.outputs(), OutputsPerPanel(shape));
}

// Of so many columns of one panel.
constexpr int64_t PanelBytes(WeightFormat format, int columns) {
  if (format.integer()) return IntegerPanelBytes(format, columns);
  return format == kFp8Format ? sizeof(Fp8Block) * (columns / kScaleBlock)
                              : sizeof(Bf16) * kPanelWidth * columns;
}

constexpr int64_t PackedBytes(const WeightShape& shape) {
  return PanelBytes(shape.format, shape.columns) * PanelsPerMatrix(shape) * shape.count;
}

inline std::byte* PanelOf(const Weight& weight, int matrix, int panel) {
  const WeightShape& shape = weight.shape;
  return weight.data +
         (int64_t{matrix} * PanelsPerMatrix(shape) + panel) * PanelBytes(shape.format, shape.columns);
}

void PackRows(const Weight& weight, const WeightRows& rows);

// Copies one row of the first matrix of a bf16 or integer weight.
void UnpackRow(const Weight& weight, int row, Bf16* to);

}  // namespace mekong::kernels::cpu
