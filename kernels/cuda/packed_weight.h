// How a weight lies in GPU memory, for every kernel that multiplies by it.
//
// A matrix is padded with zeros to whole tiles of 128 rows. Each strip of 16 rows is a run of steps of 64
// columns, so that a warp reads it from end to end, 16 bytes a lane. In a SwiGLU, a strip is 8 gates and then
// their 8 values, which leaves each pair of sums in one thread. Scales follow the values.
//
// A step of bf16 or FP8 is made of panels, each 64 bytes of all 16 rows. For integers, see integer_codes.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/types.h"
#include "kernels/weight.h"

namespace mekong::kernels::cuda {

inline constexpr int kStripRows = 16;
inline constexpr int kTileRows = 128;
inline constexpr int kTileStrips = kTileRows / kStripRows;
inline constexpr int kPanelRowBytes = 64;
inline constexpr int kPanelBytes = kStripRows * kPanelRowBytes;
inline constexpr int kStepColumns = 64;  // what the kernels multiply at a time

MEKONG_HOST_DEVICE constexpr int StepBytes(Codes codes) {
  return kStripRows * kStepColumns * WeightFormat{codes}.bits() / 8;
}

struct PackedWeight {
  PackedWeight() = default;
  explicit PackedWeight(const Weight& weight)
      : data(weight.data),
        rows(RoundUp(weight.shape.rows, kTileRows)),
        steps(weight.shape.columns / kStepColumns),
        step_bytes(StepBytes(weight.shape.format.codes)),
        block_words(weight.shape.format.scale_words()),
        row_words(weight.shape.scale_words()),
        format(weight.shape.format),
        swiglu(weight.shape.swiglu) {}

  MEKONG_HOST_DEVICE int StripBytes() const { return steps * step_bytes; }
  MEKONG_HOST_DEVICE int64_t ValueBytes() const { return int64_t{rows / kStripRows} * StripBytes(); }
  MEKONG_HOST_DEVICE int64_t MatrixBytes() const {
    return ValueBytes() + sizeof(uint32_t) * rows * row_words;
  }
  MEKONG_HOST_DEVICE int StripOutputs() const { return swiglu ? kStripRows / 2 : kStripRows; }
  MEKONG_HOST_DEVICE int TileOutputs() const { return swiglu ? kTileRows / 2 : kTileRows; }
  // The row of an output, or of its gate.
  MEKONG_HOST_DEVICE int RowOf(int output) const {
    return swiglu ? output / 8 * kStripRows + output % 8 : output;
  }

  MEKONG_HOST_DEVICE std::byte* Values(int matrix, int strip) const {
    return data + matrix * MatrixBytes() + int64_t{strip} * StripBytes();
  }
  // A byte of a row of bf16 or FP8.
  MEKONG_HOST_DEVICE std::byte* RowByte(int matrix, int row, int byte) const {
    return Values(matrix, row / kStripRows) + byte / kPanelRowBytes * kPanelBytes +
           row % kStripRows * kPanelRowBytes + byte % kPanelRowBytes;
  }
  // Each word of each block comes 16 times, with those of rows r and r + 8 side by side.
  MEKONG_HOST_DEVICE uint32_t* Scales(int matrix, int strip, int block = 0) const {
    return reinterpret_cast<uint32_t*>(data + matrix * MatrixBytes() + ValueBytes()) +
           (strip * row_words + block * block_words) * kStripRows;
  }

  std::byte* data = nullptr;
  int rows = 0;
  int steps = 0;
  int step_bytes = 0;   // of a strip
  int block_words = 0;  // of a row's scales
  int row_words = 0;
  WeightFormat format;
  bool swiglu = false;
};

class Stream;

// Of one row of WeightRows::values.
inline int64_t UnpackedRowBytes(const WeightShape& shape) {
  return shape.columns * (shape.format == kBf16Format ? sizeof(Bf16) : 1);
}

// As Device::Pack, for rows in pinned host memory.
void EnqueuePack(const Weight& weight, const WeightRows& rows, Stream& stream);

}  // namespace mekong::kernels::cuda
