// How a weight lies in GPU memory, for every kernel that multiplies by it.
//
// A matrix is padded with zeros to whole tiles of 128 rows. Each strip of 16 rows is a run of panels, and a
// panel is 64 bytes of each of those rows, so that a warp reads a strip from end to end, 16 bytes a lane. In
// a SwiGLU, a strip is 8 gates and then their 8 values, which leaves each pair of sums in one thread. FP8
// scales follow the values.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/types.h"
#include "kernels/weight.h"

namespace mekong::kernels::cuda {

inline constexpr int kStripRows = 16;
inline constexpr int kTileRows = 128;
inline constexpr int kPanelRowBytes = 64;
inline constexpr int kPanelBytes = kStripRows * kPanelRowBytes;
inline constexpr int kStepColumns = 64;  // what the kernels multiply at a time

struct PackedWeight {
  PackedWeight() = default;
  explicit PackedWeight(const Weight& weight)
      : data(weight.data),
        rows(RoundUp(weight.shape.rows, kTileRows)),
        steps(weight.shape.columns / kStepColumns),
        fp8(weight.shape.format == kFp8Format),
        swiglu(weight.shape.swiglu) {}

  MEKONG_HOST_DEVICE int Panels() const { return fp8 ? steps : 2 * steps; }  // of a strip
  MEKONG_HOST_DEVICE int ScaleBlocks() const { return fp8 ? steps / (kScaleBlock / kStepColumns) : 0; }
  MEKONG_HOST_DEVICE int64_t ValueBytes() const { return int64_t{rows} * Panels() * kPanelRowBytes; }
  MEKONG_HOST_DEVICE int64_t MatrixBytes() const {
    return ValueBytes() + sizeof(float) * rows * ScaleBlocks();
  }
  MEKONG_HOST_DEVICE int StripOutputs() const { return swiglu ? kStripRows / 2 : kStripRows; }
  MEKONG_HOST_DEVICE int TileOutputs() const { return swiglu ? kTileRows / 2 : kTileRows; }
  // The row of an output, or of its gate.
  MEKONG_HOST_DEVICE int RowOf(int output) const {
    return swiglu ? output / 8 * kStripRows + output % 8 : output;
  }

  MEKONG_HOST_DEVICE std::byte* Values(int matrix, int row, int byte = 0) const {
    const int64_t panel = int64_t{row / kStripRows} * Panels() + byte / kPanelRowBytes;
    return data + matrix * MatrixBytes() + panel * kPanelBytes + row % kStripRows * kPanelRowBytes +
           byte % kPanelRowBytes;
  }
  // A strip has 16 for each block of columns, with those of rows r and r + 8 side by side.
  MEKONG_HOST_DEVICE float* Scale(int matrix, int row, int block = 0) const {
    return reinterpret_cast<float*>(data + matrix * MatrixBytes() + ValueBytes()) +
           (row / kStripRows * ScaleBlocks() + block) * kStripRows + row % 8 * 2 + row / 8 % 2;
  }

  std::byte* data = nullptr;
  int rows = 0;
  int steps = 0;
  bool fp8 = false;
  bool swiglu = false;
};

class Stream;

// As Device::Pack, for rows in pinned host memory.
void EnqueuePack(const Weight& weight, const WeightRows& rows, Stream& stream);

}  // namespace mekong::kernels::cuda
