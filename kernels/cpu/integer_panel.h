// A panel of integer weights, as small as its format, and laid out for byte dot products.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/panel.h"
#include "kernels/types.h"
#include "kernels/weight_format.h"

namespace mekong::kernels::cpu {

// All of it is lines: a 32-bit word for each of the panel's outputs. It is cut into slices of so many
// columns, the last of which may be shorter. A slice has the scale words of its blocks, and then its groups.
inline constexpr int kSliceColumns = 2 * kScaleBlock;
inline constexpr int kLineBytes = sizeof(uint32_t) * kPanelWidth;

// A group is eight quads of columns, in a line for each bit of the codes. Byte i of a word belongs to column
// i of a quad. Codes of 8 bits have a line for each quad. Others have their low four bits two quads to a
// line, and then any higher bits in a line for as many quads as fill it. Earlier quads take lower bits.
inline constexpr int kGroupColumns = 32;
inline constexpr int kQuads = kGroupColumns / 4;
inline constexpr int kSliceGroups = kSliceColumns / kGroupColumns;

// Some bits of each code of a quad.
struct Field {
  uint32_t line;
  uint32_t shift;
  uint32_t mask;  // once shifted down
};

constexpr Field LowField(int bits, uint32_t quad) {
  if (bits == 8) return {quad, 0, 0xffffffff};
  return {quad / 2 + (bits == 6 ? quad / 4 : 0), quad % 2 * 4, 0x0f0f0f0f};
}

// Of codes of 5 or 6 bits.
constexpr Field HighField(int bits, uint32_t quad) {
  return bits == 5 ? Field{4, quad, 0x01010101} : Field{quad / 4 * 3 + 2, quad % 4 * 2, 0x03030303};
}

constexpr int ScaleLines(WeightFormat format, int columns) {
  return DivideUp(columns, kScaleBlock) * format.scale_words();
}

constexpr int64_t IntegerPanelBytes(WeightFormat format, int columns) {
  return int64_t{kLineBytes} * (ScaleLines(format, columns) + columns / kGroupColumns * format.bits());
}

// Writes the outputs from `output` on. `scales` has each row's words.
void PackIntegers(WeightFormat format, Matrix<const uint8_t> codes, const uint32_t* scales, int output,
                  std::byte* panel);

// The weights of one output, rounded.
void UnpackIntegers(WeightFormat format, const std::byte* panel, int output, int columns, Bf16* to);

}  // namespace mekong::kernels::cpu
