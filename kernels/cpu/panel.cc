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
HWY_NOINLINE void MultiplyTile(const PanelProduct& product, int first_row, const std::byte* fetch,
                               uint32_t bytes_per_pair) {
  constexpr int kVectors = TileVectors(kRows);
  constexpr int kStrips = kPanelVectors / kVectors;
  constexpr int kFetches = std::max(4 / kStrips, 1);
  const int pairs = product.in.columns / 2;
  const int64_t stride = product.in.stride;
  const int64_t fetch_step = DivideUp(bytes_per_pair, kStrips * kFetches);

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
  const uint32_t rows = product.in.rows, tiles = DivideUp(rows, kTileRows), pairs = product.in.columns / 2;
  const uint32_t fewest = rows / tiles, with_more = rows % tiles;
  const uint32_t bytes_per_pair = DivideUp<uint32_t>(product.upcoming.bytes, tiles * pairs);
  const auto* fetch =
      static_cast<const std::byte*>(product.upcoming.data ? product.upcoming.data : product.panel);
  for (uint32_t tile = 0, row = 0; tile < tiles; ++tile, fetch += bytes_per_pair * pairs) {
    const int count = fewest + (tile < with_more);
    kTiles[count - 1](product, row, fetch, bytes_per_pair);
    row += count;
  }
}

constexpr hn::ScalableTag<uint8_t> kU8;
constexpr hn::ScalableTag<int16_t> kI16;
using Words = hn::Vec<decltype(kI16)>;

// From the high byte of each word.
HWY_INLINE Words WidenNormal(Words codes) {
  constexpr int16_t kSignAndMagnitude = -0x8000 + 0x07f0, kBiasDifference = (127 - 7) << 7;
  return (hn::ShiftRight<4>(codes) & hn::Set(kI16, kSignAndMagnitude)) + hn::Set(kI16, kBiasDifference);
}

HWY_INLINE void WidenAny(Words words, Words& from_low, Words& from_high) {
  // A magnitude plus its offset is 8 * (exponent + 11) + mantissa of a normalised number, or 0 for zero. The
  // high four bits of that choose the bf16's high byte, and the low four begin its low byte.
  alignas(16) static constexpr uint8_t kOffsets[16] = {0, 15, 22, 25, 28, 29, 30, 31, 32};
  alignas(16) static constexpr uint8_t kHighBytes[16] = {0, 59, 60, 61, 62, 63, 64, 65, 66, 67};
  const auto codes = hn::BitCast(kU8, words), magnitude = codes & hn::Set(kU8, 0x7f);
  const auto normal =
      magnitude + hn::TableLookupBytes(hn::LoadDup128(kU8, kOffsets), hn::Min(magnitude, hn::Set(kU8, 8)));
  const auto unsigned_high = hn::TableLookupBytes(hn::LoadDup128(kU8, kHighBytes), hn::ShiftRight<4>(normal));
  const Words high = hn::BitCast(kI16, hn::OrAnd(unsigned_high, codes, hn::Set(kU8, 0x80)));
  const Words low = hn::BitCast(kI16, normal), low_mask = hn::Set(kI16, 0x00f0);
  from_low = hn::OrAnd(hn::ShiftLeft<8>(high), hn::ShiftLeft<4>(low), low_mask);
  from_high = hn::OrAnd(hn::AndNot(hn::Set(kI16, 0x00ff), high), hn::ShiftRight<4>(low), low_mask);
}

void Widen(const Fp8Block& block, Bf16* panel, Upcoming upcoming) {
  const auto* fetch = static_cast<const std::byte*>(upcoming.data);
  const int64_t fetch_step = DivideUp<int64_t>(upcoming.bytes, sizeof(block.codes) / 64);
  const auto* codes = reinterpret_cast<const int16_t*>(block.codes);
  auto* lines = reinterpret_cast<int16_t*>(panel);
  for (const bool unusual : block.unusual) {
    HWY_UNROLL(4) for (int i = 0; i < 4; ++i, fetch += fetch_step) Prefetch(fetch);
    HWY_UNROLL(8) for (int i = 0; i < kLine; i += 2 * kLanes) {
      const Words words = hn::Load(kI16, codes + i);
      Words from_low = WidenNormal(hn::ShiftLeft<8>(words)), from_high = WidenNormal(words);
      if (HWY_UNLIKELY(unusual)) WidenAny(words, from_low, from_high);
      hn::Store(from_low, kI16, lines + i);
      hn::Store(from_high, kI16, lines + kLine + i);
    }
    codes += kLine;
    lines += 2 * kLine;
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

void WidenPanel(const Fp8Block& block, Bf16* panel, Upcoming upcoming) {
  HWY_DYNAMIC_DISPATCH(Widen)(block, panel, upcoming);
}

}  // namespace mekong::kernels::cpu
#endif
