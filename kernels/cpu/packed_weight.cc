#include "kernels/cpu/packed_weight.h"

#include <algorithm>
#include <atomic>
#include <cstring>

namespace mekong::kernels::cpu {
namespace {

constexpr int kRowsPerCacheLine = 16;
constexpr uint8_t kE4m3Exponent = 0x78;

struct Place {
  int panel;
  int output;
  int room;  // rows from here on that lie side by side in one cache line
};

Place PlaceOf(const WeightShape& shape, int row) {
  const int width = OutputsPerPanel(shape), half = row / shape.outputs(), index = row % shape.outputs();
  return {index / width, half * width + index % width,
          std::min(kRowsPerCacheLine - index % kRowsPerCacheLine, shape.outputs() - index)};
}

void PackBf16(Matrix<const Bf16> rows, int output, Bf16* panel) {
  for (int column = 0; column < rows.columns; column += 2) {
    Bf16* to = panel + PanelIndex(column, output);
#pragma GCC unroll 16
    for (int row = 0; row < rows.rows; ++row) std::memcpy(to + 2 * row, rows[row] + column, 2 * sizeof(Bf16));
  }
}

void PackFp8(Matrix<const uint8_t> rows, const uint32_t* scales, int output, Fp8Block* blocks) {
  const int block_count = rows.columns / kScaleBlock;
  for (int block = 0; block < block_count; ++block) {
    for (int row = 0; row < rows.rows; ++row) {
      blocks[block].scales[output + row] = BitCast<float>(scales[row * block_count + block]);
      const uint8_t* from = rows[row] + block * kScaleBlock;
      uint8_t* to = blocks[block].codes + CodeIndex(0, output + row);
      for (int column = 0; column < kScaleBlock; column += 4, from += 4, to += CodeIndex(4, 0)) {
        const uint8_t word[] = {from[0], from[2], from[1], from[3]};
        std::memcpy(to, word, sizeof(word));
        if (std::ranges::any_of(word, [](uint8_t code) { return (code & kE4m3Exponent) == 0; })) {
          std::atomic_ref(blocks[block].unusual[column / 4]).store(true, std::memory_order_relaxed);
        }
      }
    }
  }
}

}  // namespace

void PackRows(const Weight& weight, const WeightRows& rows) {
  const int columns = weight.shape.columns;
  for (int row = 0, count = 0; row < rows.rows; row += count) {
    const Place place = PlaceOf(weight.shape, rows.first_row + row);
    count = std::min(place.room, rows.rows - row);
    std::byte* panel = PanelOf(weight, rows.matrix, place.panel);
    const int64_t first = int64_t{row} * columns;
    const Matrix<const uint8_t> codes = {static_cast<const uint8_t*>(rows.values) + first, count, columns,
                                         columns};
    const uint32_t* scales = rows.scales + int64_t{row} * weight.shape.scale_words();
    if (weight.shape.format.integer()) {
      PackIntegers(weight.shape.format, codes, scales, place.output, panel);
    } else if (weight.shape.format == kFp8Format) {
      PackFp8(codes, scales, place.output, reinterpret_cast<Fp8Block*>(panel));
    } else {
      PackBf16({static_cast<const Bf16*>(rows.values) + first, count, columns, columns}, place.output,
               reinterpret_cast<Bf16*>(panel));
    }
  }
}

void UnpackRow(const Weight& weight, int row, Bf16* to) {
  const Place place = PlaceOf(weight.shape, row);
  const std::byte* bytes = PanelOf(weight, 0, place.panel);
  if (weight.shape.format.integer()) {
    return UnpackIntegers(weight.shape.format, bytes, place.output, weight.shape.columns, to);
  }
  const auto* panel = reinterpret_cast<const Bf16*>(bytes);
  for (int column = 0; column < weight.shape.columns; column += 2) {
    std::memcpy(to + column, panel + PanelIndex(column, place.output), 2 * sizeof(Bf16));
  }
}

}  // namespace mekong::kernels::cpu
