#include "kernels/cpu/integer_product.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/integer_product.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "kernels/cpu/integer_decoders-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<int8_t> kI8;
constexpr hn::ScalableTag<int16_t> kI16;

constexpr int kCacheLine = 64;

// Whether one instruction adds four products of bytes to a sum.
constexpr bool kHasDots = HWY_ARCH_X86 ? HWY_TARGET <= HWY_AVX3_DL : HWY_TARGET == HWY_NEON_BF16;

// A few rows of one slice.
struct Tile {
  const RoundedSlice* in;
  const uint32_t* codes;
  const SliceScales* scales;
  int spans;
  int biases;  // how many
  float* sums;
  const std::byte* fetch;
  int fetches_per_span;  // cache lines
};

// What a tile's code is made for.
struct Kind {
  Codes codes;
  int span = kGroupColumns;  // columns of one dot product
  bool power_of_two = false;
  bool many = false;  // one of many tiles, whose codes are levels. It has registers for its sums

  constexpr int lines() const { return WeightFormat{codes}.bits() * span / kGroupColumns; }  // of a span
  constexpr int level_bits() const { return codes == Codes::kTable4 ? 8 : WeightFormat{codes}.bits(); }
  constexpr int most_rows() const { return many ? 3 : kHasDots ? 6 : 4; }
};

// Vectors of outputs that a tile takes at a time. Zen 5 loses a sixth of its rate with more than 12 sums.
constexpr int TileVectors(int rows) { return rows <= (HWY_REGISTERS == 32 ? 3 : 1) ? 4 : 2; }

template <int kRows, int kVectors, class Visit>
HWY_INLINE void ForEachSum(Visit visit) {
  HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
    HWY_UNROLL(4) for (int i = 0; i < kVectors; ++i) visit(row, i);
  }
}

// The dot product of some quads of levels and of inputs, for a vector of outputs.
template <int kLevelBits, bool kNative = kHasDots>
class Dots {
 public:
  HWY_INLINE void Start(Ints start) { sum_ = start; }
  template <class Values>
  HWY_INLINE void Add(Bytes levels, Values values, bool /*second*/) {
    sum_ = hn::SumOfMulQuadAccumulate(kI32, levels, values, sum_);
  }
  HWY_INLINE Ints Sum(Ints /*start*/) const { return sum_; }

 private:
  Ints sum_;
};

// Pairs of products are summed in 16 bits for as long as they cannot overflow: a whole group with levels of 4
// bits, and two quads with up to 6. Levels of 8 bits would at once, so their middle is taken off first, and
// their signs move to the inputs.
template <int kLevelBits>
class Dots<kLevelBits, false> {
 public:
  HWY_INLINE void Start(Ints /*start*/) {
    pairs_ = hn::Zero(kI16);
    sum_ = hn::Zero(kI32);
  }
  template <class Values>
  HWY_INLINE void Add(Bytes levels, Values values, bool second) {
    if constexpr (kLevelBits == 8) {
      const auto centred = hn::BitCast(kI8, levels ^ hn::Set(kU8, 0x80));
      levels = hn::BitCast(kU8, hn::Abs(centred));
      values = hn::IfNegativeThenNegOrUndefIfZero(centred, values);
    }
    pairs_ += hn::SatWidenMulPairwiseAdd(kI16, levels, values);
    if (kLevelBits == 8 || (kLevelBits > 4 && second)) {
      sum_ += Widened();
      pairs_ = hn::Zero(kI16);
    }
  }
  HWY_INLINE Ints Sum(Ints start) const {
    return kLevelBits == 8 ? sum_ : start + (kLevelBits == 4 ? Widened() : sum_);
  }

 private:
  HWY_INLINE Ints Widened() const { return hn::WidenMulPairwiseAdd(kI32, pairs_, hn::Set(kI16, 1)); }

  hn::Vec<decltype(kI16)> pairs_;
  Ints sum_;
};

// Gives `add` the dot product of one span, times the inputs' scale, and then the weights' scale.
template <Kind kKind, int kRows, int kVectors, class Add>
HWY_INLINE void MultiplySpan(const Tile& tile, size_t span, size_t output, Add add) {
  const size_t group = span / (kGroupColumns / kKind.span);
  const auto start = [&](int row) HWY_ATTR {
    const Ints plain = hn::Set(kI32, tile.in[row].starts[span]);
    return kKind.power_of_two ? plain + hn::BitCast(kI32, Splat(tile.in[row].carriers[group])) : plain;
  };
  Dots<kKind.level_bits()> dots[kRows][kVectors];
  ForEachSum<kRows, kVectors>([&](int row, int i) HWY_ATTR { dots[row][i].Start(start(row)); });

  const uint32_t* codes = tile.codes + span * kKind.lines() * kPanelWidth + output;
  // Unrolled, plain additions would be reordered until they no longer fit in registers.
  constexpr size_t kSpanQuads = kKind.span / 4;
  HWY_UNROLL(kHasDots ? 4 : 1) for (size_t first = 0; first < kSpanQuads; first += 2) {
    HWY_UNROLL(2) for (size_t second = 0; second < 2; ++second) {
      const size_t quad = first | second;
      Bytes levels[kVectors];
      HWY_UNROLL(4)
      for (int i = 0; i < kVectors; ++i) levels[i] = LevelsOfQuad<kKind.codes>(codes + i * kLanes, quad);
      ForEachSum<kRows, kVectors>([&](int row, int i) HWY_ATTR {
        float word;
        hwy::CopyBytes<sizeof(word)>(tile.in[row].values + span * kKind.span + quad * 4, &word);
        dots[row][i].Add(levels[i], hn::BitCast(kI8, Splat(word)), second);
      });
    }
  }

  Floats scales[kVectors];
  HWY_UNROLL(4)
  for (int i = 0; i < kVectors; ++i) scales[i] = Get(tile.scales->scales[span] + output + i * kLanes);
  HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
    const Floats factor =
        Splat(kKind.power_of_two ? tile.in[row].carriers[group] : tile.in[row].scales[group]);
    const Ints first = start(row);
    HWY_UNROLL(4) for (int i = 0; i < kVectors; ++i) {
      const Ints dot = dots[row][i].Sum(first);
      // Both are exact where scales are powers of two.
      add(row, i, kKind.power_of_two ? hn::BitCast(kF32, dot) - factor : hn::ConvertTo(kF32, dot) * factor,
          scales[i]);
    }
  }
}

template <bool kMany>
HWY_INLINE void Fetch(const std::byte*& next, int lines) {
  for (const std::byte* end = next + lines * kCacheLine; next < end; next += 2 * kCacheLine) {
    __builtin_prefetch(next, 0, kMany ? 2 : 0);
    __builtin_prefetch(next + kCacheLine, 0, kMany ? 2 : 0);
  }
}

// Adds the biases to a strip of outputs, as a small product of the inputs' sums, after whatever `multiply`
// adds.
template <int kRows, int kVectors, class Multiply>
HWY_INLINE void WithBiases(const Tile& tile, size_t output, Multiply multiply) {
  Floats sums[kRows][kVectors];
  const auto stored = [&](int row, int i) { return tile.sums + row * kPanelWidth + output + i * kLanes; };
  ForEachSum<kRows, kVectors>([&](int row, int i) HWY_ATTR { sums[row][i] = Get(stored(row, i)); });
  multiply(sums);
  for (int group = 0; group < tile.biases; ++group) {
    ForEachSum<kRows, kVectors>([&](int row, int i) HWY_ATTR {
      sums[row][i] = hn::MulAdd(Splat(tile.in[row].sums[group]),
                                Get(tile.scales->biases[group] + output + i * kLanes), sums[row][i]);
    });
  }
  ForEachSum<kRows, kVectors>([&](int row, int i) HWY_ATTR { Put(sums[row][i], stored(row, i)); });
}

template <Kind kKind, int kRows>
[[gnu::flatten]] void MultiplyTile(const Tile& shared) {
  constexpr int kVectors = TileVectors(kRows), kStrip = kVectors * kLanes;
  const Tile tile = shared;  // out of the stores' reach
  const std::byte* fetch = tile.fetch;
  if constexpr (kKind.many) {
    HWY_UNROLL(1) for (size_t output = 0; output < kPanelWidth; output += kStrip) {
      WithBiases<kRows, kVectors>(tile, output, [&](auto& sums) HWY_ATTR {
        for (int span = 0; span < tile.spans; ++span) {
          if (output == 0) Fetch<true>(fetch, tile.fetches_per_span);
          MultiplySpan<kKind, kRows, kVectors>(tile, span, output,
                                               [&](int row, int i, Floats a, Floats b) HWY_ATTR {
                                                 sums[row][i] = hn::MulAdd(a, b, sums[row][i]);
                                               });
        }
      });
    }
  } else {
    for (int span = 0; span < tile.spans; ++span) {
      Fetch<false>(fetch, tile.fetches_per_span);
      HWY_UNROLL(1) for (size_t output = 0; output < kPanelWidth; output += kStrip) {
        MultiplySpan<kKind, kRows, kVectors>(
            tile, span, output, [&](int row, int i, Floats a, Floats b) HWY_ATTR {
              float* sum = tile.sums + row * kPanelWidth + output + i * kLanes;
              Put(hn::MulAdd(a, b, Get(sum)), sum);
            });
      }
    }
    for (size_t output = 0; tile.biases > 0 && output < kPanelWidth; output += kStrip) {
      WithBiases<kRows, kVectors>(tile, output, [](auto&) {});
    }
  }
}

template <Codes kCodes>
void Widen(const uint32_t* codes, int groups, uint32_t* levels) {
  for (int group = 0; group < groups; ++group) {
    for (int output = 0; output < kPanelWidth; output += kLanes) {
      Bytes quads[kQuads];
      HWY_UNROLL(8)
      for (int quad = 0; quad < kQuads; ++quad) quads[quad] = LevelsOfQuad<kCodes>(codes + output, quad);
      HWY_UNROLL(8) for (int quad = 0; quad < kQuads; ++quad) {
        hn::Store(hn::BitCast(kU32, quads[quad]), kU32, levels + quad * kPanelWidth + output);
      }
    }
    codes += WeightFormat{kCodes}.bits() * kPanelWidth;
    levels += kQuads * kPanelWidth;
  }
}

// How a product's slices are multiplied.
struct Method {
  std::span<void (*const)(const Tile&)> tiles;  // for one row, two rows...
  void (*widen)(const uint32_t* codes, int groups, uint32_t* levels) = nullptr;
};

template <Kind kKind>
constexpr auto kTiles = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  return std::array{MultiplyTile<kKind, kIndex + 1>...};
}(std::make_integer_sequence<int, kKind.most_rows()>());

// From `kManyRows` on, a slice's codes are first widened to a byte each, for all tiles to share.
template <Codes kCodes, int kManyRows, int kSpan = kGroupColumns>
Method MethodFor(int rows, bool power_of_two) {
  if constexpr (kHasDots) {
    if (rows >= kManyRows) {
      return {power_of_two ? kTiles<Kind{Codes::kInt8, kSpan, true, true}>
                           : kTiles<Kind{Codes::kInt8, kSpan, false, true}>,
              kCodes == Codes::kInt8 ? nullptr : Widen<kCodes>};
    }
  }
  return {kTiles<Kind{kCodes, kSpan}>};
}

Method MethodFor(const IntegerProduct& product) {
  using enum Codes;
  static constexpr Method (*kByCodes[])(int, bool) = {MethodFor<kInt4, 13>, MethodFor<kInt5, 13>,
                                                      MethodFor<kInt6, 13, 16>, MethodFor<kInt8, 13>,
                                                      MethodFor<kTable4, 13>};
  return kByCodes[static_cast<int>(product.format.codes) - static_cast<int>(kInt4)](
      product.in.columns, ScalesByPowersOfTwo(product.format, product.phase));
}

void MultiplySlices(const IntegerProduct& product, absl::FunctionRef<void(int, int)> done) {
  constexpr int kLookAhead = 4 << 10, kTilesPerCall = 4;
  const WeightFormat format = product.format;
  const Method method = MethodFor(product);
  const int rows = product.in.columns, tiles = DivideUp<int>(rows, method.tiles.size());
  const int fewest = rows / tiles, with_more = rows % tiles;
  SliceScales scales;
  alignas(64) uint32_t levels[kSliceGroups * kQuads * kPanelWidth];
  const std::byte* slice = product.panel;
  for (int column = 0; column < product.columns; column += kSliceColumns) {
    const int columns = std::min(kSliceColumns, product.columns - column);
    const int bytes = IntegerPanelBytes(format, columns),
              spans = columns / std::min(format.group(), kGroupColumns);
    const auto* words = reinterpret_cast<const uint32_t*>(slice);
    Tile tile = {.in = product.in[column / kSliceColumns],
                 .codes = words + ScaleLines(format, columns) * kPanelWidth,
                 .scales = &scales,
                 .spans = spans,
                 .biases = HasBiases(format.scaling) ? DivideUp(columns, format.group()) : 0,
                 .sums = product.sums,
                 .fetch = slice + kLookAhead + (tiles > 1 ? bytes : bytes / spans),
                 .fetches_per_span = 2 * DivideUp(bytes, 2 * kCacheLine * tiles * spans)};
    const std::byte* const fetch_end = tile.fetch + bytes;
    DecodeScales(format, words, columns, scales);
    if (method.widen != nullptr) {
      method.widen(tile.codes, columns / kGroupColumns, levels);
      tile.codes = levels;
    }
    for (int i = 0, row = 0, reported = 0; i < tiles; ++i) {
      const int count = fewest + (i < with_more);
      for (int j = 0; column == 0 && j < count * kPanelWidth; j += kLanes) Put(Splat(0), tile.sums + j);
      method.tiles[count - 1](tile);
      tile.in += count;
      tile.sums += count * kPanelWidth;
      tile.fetch += tile.fetches_per_span * spans * kCacheLine;
      if (tile.fetch >= fetch_end) tile.fetches_per_span = 0;
      row += count;
      if (column + columns == product.columns && (row == rows || (i + 1) % kTilesPerCall == 0)) {
        done(reported, row - reported);
        reported = row;
      }
    }
    slice += bytes;
  }
}

}  // namespace
}  // namespace mekong::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::kernels::cpu {

HWY_EXPORT(MultiplySlices);

void MultiplyIntegers(const IntegerProduct& product, absl::FunctionRef<void(int first, int count)> done) {
  HWY_DYNAMIC_DISPATCH(MultiplySlices)(product, done);
}

}  // namespace mekong::kernels::cpu
#endif
