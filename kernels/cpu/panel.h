// The one bf16 multiplication, under every weight and both halves of attention.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/types.h"
#include "kernels/weight.h"

namespace mekong::kernels::cpu {

// A panel is the right-hand side of a product with 64 outputs, stored as [depth / 2, output, depth % 2]. One
// load then feeds a dot-product instruction, and a whole panel is read from first byte to last.
inline constexpr int kPanelWidth = 64;

constexpr int64_t PanelIndex(int64_t depth, int output) {
  return depth / 2 * 2 * kPanelWidth + output * 2 + depth % 2;
}

// FP8 codes are stored as [depth / 4, output, depth % 2, depth / 2 % 2], so that the low and the high bytes
// of their 16-bit words each widen into one line of a panel.
constexpr int64_t CodeIndex(int64_t depth, int output) {
  return PanelIndex(depth / 4 * 2 + depth % 2, output) * 2 + depth / 2 % 2;
}

inline constexpr int kCacheLine = 64;

// Memory that is needed next, to be fetched at an even pace while the present work goes on.
struct Upcoming {
  const void* data = nullptr;
  int64_t bytes = 0;

  // The share of work items `first` to `first + count`, of `total`.
  Upcoming Part(int first, int count, int total) const {
    return {static_cast<const std::byte*>(data) + bytes * first / total, bytes * count / total};
  }
};

// Weights are read in order up to `end`, and after that from `then`.
struct Stream {
  const std::byte* end;
  const std::byte* then;

  const std::byte* Ahead(const std::byte* at, int64_t bytes) const {
    return bytes < end - at ? at + bytes : then + (bytes - (end - at));
  }
};

// sums = in * panel. Each sum is one chain in a fixed order. Its bits depend neither on the other rows, nor
// on zeros at the end of its row, nor on which multiples of kScaleBlock cut the depth into products that
// accumulate.
struct PanelProduct {
  Matrix<const Bf16> in;  // [rows, depth]; neither is 0, and the depth is even
  const Bf16* panel;
  Matrix<float> sums;  // [rows, kPanelWidth]
  bool accumulate = false;
  const float* scales =
      nullptr;  // if set, [kPanelWidth] factors of this product alone, whose depth is kScaleBlock
  Upcoming upcoming;
};

// Products are fastest with a multiple of this many rows.
inline constexpr int kTileRows = 6;

void MultiplyPanel(const PanelProduct& product);

// kScaleBlock depths of a panel in E4M3.
struct alignas(64) Fp8Block {
  float scales[kPanelWidth];
  // Whether four depths have a zero or denormal code. Few do, and the others widen in half the time.
  bool unusual[kScaleBlock / 4];
  alignas(64) uint8_t codes[kScaleBlock * kPanelWidth];
};

// Turns the codes into a panel, exactly, and leaves the scales to the product.
void WidenPanel(const Fp8Block& block, Bf16* panel, Upcoming upcoming);

// MultiplyPanel for a block, with the same bits as if it were widened first. That is faster for a few rows on
// some processors; otherwise this returns false and does nothing.
bool MultiplyUnwidened(const Fp8Block& block, const PanelProduct& product);

}  // namespace mekong::kernels::cpu
