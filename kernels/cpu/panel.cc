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

// A few rows of a PanelProduct.
struct Tile {
  Matrix<const Factor> in;
  const Bf16* panel;
  Matrix<float> sums;
  bool accumulate;
  const float* scales;
  const std::byte* fetch;
  uint32_t fetch_per_pair;  // bytes
};

// With floats for factors, a tile goes over its even depths and then its odd ones.
constexpr int kPasses = 2 / kPerWord;

template <int kRows, int kVectors>
HWY_INLINE void AddLine(const Factor* in, int64_t stride, const Bf16* line, int pass,
                        Floats (&sums)[kRows][kVectors]) {
  constexpr hn::ScalableTag<hwy::bfloat16_t> kBf16;
  HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
    float word;
    hwy::CopyBytes<sizeof(word)>(in + row * stride + pass, &word);
    HWY_UNROLL(8) for (int i = 0; i < kVectors; ++i) {
      const auto pairs = hn::Load(kBf16, reinterpret_cast<const hwy::bfloat16_t*>(line) + i * 2 * kLanes);
      const Floats words = kPasses == 1 ? hn::BitCast(kF32, pairs)
                           : pass == 0  ? hn::PromoteEvenTo(kF32, pairs)
                                        : hn::PromoteOddTo(kF32, pairs);
      sums[row][i] = MulAddWords(Splat(word), words, sums[row][i]);
    }
  }
}

template <int kRows>
HWY_NOINLINE void MultiplyTile(const Tile& tile) {
  constexpr int kVectors = TileVectors(kRows);
  constexpr int kStrips = kPanelVectors / kVectors;
  constexpr int kFetches = std::max(4 / kStrips / kPasses, 1);
  const int64_t stride = tile.in.stride,
                fetch_step = DivideUp<uint32_t>(tile.fetch_per_pair, kStrips * kPasses * kFetches);
  const std::byte* fetch = tile.fetch;

  for (int output = 0; output < kPanelWidth; output += kVectors * kLanes) {
    const Matrix<float> to = tile.sums.Columns(output, kVectors * kLanes);
    Floats sums[kRows][kVectors];
    const auto for_each_sum = [&](auto visit) HWY_ATTR {
      HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
        HWY_UNROLL(8)
        for (int i = 0; i < kVectors; ++i) visit(sums[row][i], to[row] + i * kLanes, output + i * kLanes);
      }
    };
    if (tile.accumulate && tile.scales == nullptr) {
      for_each_sum([](Floats& sum, const float* stored, int) HWY_ATTR { sum = Get(stored); });
    } else {
      for_each_sum([](Floats& sum, const float*, int) HWY_ATTR { sum = Splat(0); });
    }

    HWY_UNROLL(2) for (int pass = 0; pass < kPasses; ++pass) {
      const Bf16* line = tile.panel + PanelIndex(0, output);
      for (const Factor* in = tile.in.data, *end = in + tile.in.columns; in != end; in += 2, line += kLine) {
        HWY_UNROLL(4) for (int i = 0; i < kFetches; ++i, fetch += fetch_step) Prefetch(fetch);
        AddLine(in, stride, line, pass, sums);
      }
    }

    if (tile.scales != nullptr) {
      for_each_sum([&](Floats& sum, const float* stored, int column) HWY_ATTR {
        sum = hn::MulAdd(sum, Get(tile.scales + column), tile.accumulate ? Get(stored) : Splat(0));
      });
    }
    for_each_sum([](const Floats& sum, float* stored, int) HWY_ATTR { Put(sum, stored); });
  }
}

// Gives a tile its rows and multiplies it. Where factors are floats, rows are converted a stretch at a time.
HWY_INLINE void MultiplyRows(Matrix<const Bf16> in, Tile& tile) {
  static constexpr decltype(&MultiplyTile<1>) kTiles[kTileRows] = {
      MultiplyTile<1>, MultiplyTile<2>, MultiplyTile<3>, MultiplyTile<4>, MultiplyTile<5>, MultiplyTile<6>};
#if HWY_NATIVE_DOT_BF16
  tile.in = in;
  kTiles[in.rows - 1](tile);
#else
  constexpr int kStretch = kScaleBlock;  // so that scales apply once
  alignas(64) float floats[kTileRows][kStretch];
  Tile stretch = tile;
  for (int first = 0; first < in.columns; first += kStretch) {
    const int count = std::min(kStretch, in.columns - first), whole = count / kLanes * kLanes;
    for (int row = 0; row < in.rows; ++row) {
      Convert(in[row] + first, whole, floats[row]);
      for (int i = whole; i < count; ++i) floats[row][i] = ToFloat(in[row][first + i]);
    }
    stretch.in = {floats[0], in.rows, count, kStretch};
    kTiles[in.rows - 1](stretch);
    stretch.panel += kStretch * kPanelWidth;
    stretch.accumulate = true;
    stretch.fetch += kStretch / 2 * tile.fetch_per_pair;
  }
#endif
}

// Cuts the rows into tiles of nearly equal size.
void MultiplyTiles(const PanelProduct& product) {
  const uint32_t rows = product.in.rows, tiles = DivideUp(rows, kTileRows), pairs = product.in.columns / 2;
  const uint32_t fewest = rows / tiles, with_more = rows % tiles;
  Tile tile = {
      .panel = product.panel,
      .accumulate = product.accumulate,
      .scales = product.scales,
      .fetch = static_cast<const std::byte*>(product.upcoming.data ? product.upcoming.data : product.panel),
      .fetch_per_pair = DivideUp<uint32_t>(product.upcoming.bytes, tiles * pairs)};
  for (uint32_t i = 0, row = 0; i < tiles; ++i) {
    const int count = fewest + (i < with_more);
    tile.sums = product.sums.Rows(row, count);
    MultiplyRows(product.in.Rows(row, count), tile);
    tile.fetch += tile.fetch_per_pair * pairs;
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

HWY_INLINE void WidenUsual(Words words, Words& from_low, Words& from_high) {
  from_low = WidenNormal(hn::ShiftLeft<8>(words));
  from_high = WidenNormal(words);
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
      Words from_low, from_high;
      HWY_UNLIKELY(unusual) ? WidenAny(words, from_low, from_high) : WidenUsual(words, from_low, from_high);
      hn::Store(from_low, kI16, lines + i);
      hn::Store(from_high, kI16, lines + kLine + i);
    }
    codes += kLine;
    lines += 2 * kLine;
  }
}

template <int kRows>
void MultiplyCodes(const Fp8Block& block, const PanelProduct& product) {
  const Matrix<const Bf16> in = product.in;
  const auto* fetch = static_cast<const std::byte*>(product.upcoming.data);
  const auto* codes = reinterpret_cast<const int16_t*>(block.codes);
  Floats sums[kRows][kPanelVectors];
  HWY_UNROLL(4) for (auto& row : sums) HWY_UNROLL(4) for (Floats& sum : row) sum = Splat(0);
  for (int quad = 0; quad < kScaleBlock / 4;
       ++quad, codes += kLine, fetch += sizeof(block) / (kScaleBlock / 4)) {
    HWY_UNROLL(5) for (int i = 0; i < 5; ++i) Prefetch(fetch + i * kCacheLine);
    Words lines[2][kPanelVectors];
    HWY_UNROLL(4)
    for (int i = 0; i < kPanelVectors; ++i)
      WidenUsual(hn::Load(kI16, codes + i * 2 * kLanes), lines[0][i], lines[1][i]);
    if (HWY_UNLIKELY(block.unusual[quad])) {
      HWY_UNROLL(4)
      for (int i = 0; i < kPanelVectors; ++i)
        WidenAny(hn::Load(kI16, codes + i * 2 * kLanes), lines[0][i], lines[1][i]);
    }
    HWY_UNROLL(8) for (int step = 0; step < 2 * kRows; ++step) {
      const int line = step / kRows, row = step % kRows;
      float word;
      hwy::CopyBytes<sizeof(word)>(in[row] + 4 * quad + 2 * line, &word);
      HWY_UNROLL(4) for (int i = 0; i < kPanelVectors; ++i) {
        sums[row][i] = MulAddWords(Splat(word), hn::BitCast(kF32, lines[line][i]), sums[row][i]);
      }
    }
  }
  HWY_UNROLL(4) for (int row = 0; row < kRows; ++row) {
    HWY_UNROLL(4) for (int i = 0; i < kPanelVectors; ++i) {
      float* stored = product.sums[row] + i * kLanes;
      Put(hn::MulAdd(sums[row][i], Get(block.scales + i * kLanes),
                     product.accumulate ? Get(stored) : Splat(0)),
          stored);
    }
  }
}

bool TryCodes([[maybe_unused]] const Fp8Block& block, [[maybe_unused]] const PanelProduct& product) {
#if HWY_NATIVE_DOT_BF16 && HWY_ARCH_X86
  static constexpr decltype(&MultiplyCodes<1>) kTiles[] = {MultiplyCodes<1>, MultiplyCodes<2>,
                                                           MultiplyCodes<3>, MultiplyCodes<4>};
  if (product.in.rows <= std::size(kTiles)) {
    kTiles[product.in.rows - 1](block, product);
    return true;
  }
#endif
  return false;
}

}  // namespace
}  // namespace mekong::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::kernels::cpu {

HWY_EXPORT(MultiplyTiles);
HWY_EXPORT(Widen);
HWY_EXPORT(TryCodes);

void MultiplyPanel(const PanelProduct& product) { HWY_DYNAMIC_DISPATCH(MultiplyTiles)(product); }

bool MultiplyUnwidened(const Fp8Block& block, const PanelProduct& product) {
  return HWY_DYNAMIC_DISPATCH(TryCodes)(block, product);
}

void WidenPanel(const Fp8Block& block, Bf16* panel, Upcoming upcoming) {
  HWY_DYNAMIC_DISPATCH(Widen)(block, panel, upcoming);
}

}  // namespace mekong::kernels::cpu
#endif
