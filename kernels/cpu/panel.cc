#include "kernels/cpu/panel.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/panel.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int kPanelVectors = kPanelWidth / kLanes;
constexpr int kLine = 2 * kPanelWidth;  // elements of one pair of depths

// As many vectors of outputs as leave registers for the operands.
constexpr int TileVectors(int rows) {
  int vectors = std::min(kPanelVectors, 8);
  while (vectors * (rows + (rows > 1)) + 2 > HWY_REGISTERS) vectors /= 2;
  return vectors;
}

HWY_INLINE void Prefetch(const std::byte* address) { __builtin_prefetch(address, 0, 3); }

// Adds one pair of depths to a tile of sums.
template <int kRows, int kVectors>
HWY_INLINE void AddPair(const Bf16* in, int64_t stride, const Bf16* line, Floats (&sums)[kRows][kVectors]) {
  constexpr hn::ScalableTag<hwy::bfloat16_t> kBf16;
  const auto load = [&](int vector) HWY_ATTR {
    return hn::Load(kBf16, reinterpret_cast<const hwy::bfloat16_t*>(line) + vector * 2 * kLanes);
  };
  const auto broadcast = [&](int row) HWY_ATTR {
    uint32_t pair;
    hwy::CopyBytes<sizeof(pair)>(in + row * stride, &pair);
    return hn::BitCast(kBf16, hn::Set(kU32, pair));
  };
  HWY_UNROLL(2) for (int half = 0; half < (HWY_NATIVE_DOT_BF16 ? 1 : 2); ++half) {
    HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
      HWY_UNROLL(8) for (int vector = 0; vector < kVectors; ++vector) {
        Floats& sum = sums[row][vector];
#if HWY_NATIVE_DOT_BF16
        Floats unused = sum;
        sum = hn::ReorderWidenMulAccumulate(kF32, broadcast(row), load(vector), sum, unused);
#else
        sum = half == 0 ? hn::MulEvenAdd(kF32, broadcast(row), load(vector), sum)
                        : hn::MulOddAdd(kF32, broadcast(row), load(vector), sum);
#endif
      }
    }
    // Loading the operands again for the second half is cheaper than the spills that keeping them causes.
    if (!HWY_NATIVE_DOT_BF16) asm volatile("" ::: "memory");
  }
}

template <int kRows>
HWY_NOINLINE void MultiplyTile(const PanelProduct& product, int first_row, Upcoming upcoming) {
  constexpr int kVectors = TileVectors(kRows);
  constexpr int kStrips = kPanelVectors / kVectors;
  constexpr int kFetches = std::max(4 / kStrips, 1);
  const int pairs = product.in.columns / 2;
  const int64_t stride = product.in.stride;
  const auto* fetch = static_cast<const std::byte*>(upcoming.data);
  const int64_t fetch_step = DivideUp<uint32_t>(upcoming.bytes, kStrips * kFetches * pairs);

  for (int output = 0; output < kPanelWidth; output += kVectors * kLanes) {
    const Matrix<float> to = product.sums.Rows(first_row, kRows).Columns(output, kVectors * kLanes);
    const bool resume = product.accumulate && product.scales == nullptr;
    Floats sums[kRows][kVectors];
    HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
      HWY_UNROLL(8)
      for (int i = 0; i < kVectors; ++i) sums[row][i] = resume ? Get(to[row] + i * kLanes) : Splat(0);
    }

    const Bf16* in = product.in[first_row];
    const Bf16* line = product.panel + PanelIndex(0, output);
    for (const Bf16* end = in + 2 * pairs; in != end; in += 2, line += kLine) {
      HWY_UNROLL(4) for (int i = 0; i < kFetches; ++i, fetch += fetch_step) Prefetch(fetch);
      AddPair(in, stride, line, sums);
    }

    if (product.scales != nullptr) {
      HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
        HWY_UNROLL(8) for (int i = 0; i < kVectors; ++i) {
          const Floats before = product.accumulate ? Get(to[row] + i * kLanes) : Splat(0);
          sums[row][i] = hn::MulAdd(sums[row][i], Get(product.scales + output + i * kLanes), before);
        }
      }
    }
    HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
      HWY_UNROLL(8) for (int i = 0; i < kVectors; ++i) Put(sums[row][i], to[row] + i * kLanes);
    }
  }
}

void MultiplyTiles(const PanelProduct& product) {
  static constexpr decltype(&MultiplyTile<1>) kTiles[kTileRows] = {
      MultiplyTile<1>, MultiplyTile<2>, MultiplyTile<3>, MultiplyTile<4>, MultiplyTile<5>, MultiplyTile<6>};
  const int rows = product.in.rows;
  const Upcoming upcoming = product.upcoming.data ? product.upcoming : Upcoming{product.panel, 0};
  for (int row = 0, tiles = DivideUp(rows, kTileRows); tiles > 0; --tiles) {
    const int count = DivideUp(rows - row, tiles);
    kTiles[count - 1](product, row, upcoming.Part(row, count, rows));
    row += count;
  }
}

void Widen(const uint8_t* codes, int depth, Bf16* panel, Upcoming upcoming) {
  constexpr hn::ScalableTag<uint8_t> kU8;
  constexpr hn::ScalableTag<uint16_t> kU16;
  // A magnitude plus its offset is 8 * (exponent + 11) + mantissa of a normalised number, or 0 for zero. The
  // high four bits of that choose the bf16's high byte, and the low four begin its low byte.
  alignas(16) static constexpr uint8_t kOffsets[16] = {0, 15, 22, 25, 28, 29, 30, 31, 32};
  alignas(16) static constexpr uint8_t kHighBytes[16] = {0, 59, 60, 61, 62, 63, 64, 65, 66, 67};
  const auto offsets = hn::LoadDup128(kU8, kOffsets), high_bytes = hn::LoadDup128(kU8, kHighBytes);
  const auto low_mask = hn::Set(kU16, 0x00f0);
  const auto* fetch = static_cast<const std::byte*>(upcoming.data);
  const int64_t fetch_step = DivideUp(upcoming.bytes, depth / 4 * kLine / (2 * kLanes));

  auto* lines = reinterpret_cast<uint16_t*>(panel);
  for (int quad = 0; quad < depth / 4; ++quad, codes += 2 * kLine, lines += 2 * kLine) {
    HWY_UNROLL(4) for (int i = 0; i < kLine; i += 2 * kLanes, fetch += fetch_step) {
      Prefetch(fetch);
      const auto code = hn::Load(kU8, codes + 2 * i);
      const auto magnitude = code & hn::Set(kU8, 0x7f);
      const auto normal = magnitude + hn::TableLookupBytes(offsets, hn::Min(magnitude, hn::Set(kU8, 8)));
      const auto high = hn::BitCast(
          kU16,
          hn::OrAnd(hn::TableLookupBytes(high_bytes, hn::ShiftRight<4>(normal)), code, hn::Set(kU8, 0x80)));
      const auto low = hn::BitCast(kU16, normal);
      hn::Store(hn::OrAnd(hn::ShiftLeft<8>(high), hn::ShiftLeft<4>(low), low_mask), kU16, lines + i);
      hn::Store(hn::OrAnd(high & hn::Set(kU16, 0xff00), hn::ShiftRight<4>(low), low_mask), kU16,
                lines + kLine + i);
    }
  }
}

}  // namespace
}  // namespace mekong::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::kernels::cpu {

HWY_EXPORT(MultiplyTiles);
HWY_EXPORT(Widen);

void MultiplyPanel(const PanelProduct& product) { HWY_DYNAMIC_DISPATCH(MultiplyTiles)(product); }

void WidenPanel(const uint8_t* codes, int depth, Bf16* panel, Upcoming upcoming) {
  HWY_DYNAMIC_DISPATCH(Widen)(codes, depth, panel, upcoming);
}

}  // namespace mekong::kernels::cpu
#endif
