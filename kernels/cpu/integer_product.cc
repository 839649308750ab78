#include "kernels/cpu/integer_product.h"

#include <algorithm>
#include <array>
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

// Whether one instruction adds four products of bytes to a sum.
constexpr bool kHasDots = HWY_ARCH_X86 ? HWY_TARGET <= HWY_AVX3_DL : HWY_TARGET == HWY_NEON_BF16;
constexpr int kMostRows = kHasDots ? 6 : 4;  // of a tile
// From so many rows on, a slice's codes are first widened to a byte each, for all tiles to share.
constexpr int kManyRows = 13;

// A few rows of one slice.
struct Tile {
  const RoundedSlice* in;
  const uint32_t* codes;
  const SliceScales* scales;
  int groups;
  int biases;  // how many
  float* sums;
  const std::byte* fetch;
  int fetch_per_group;  // bytes
};

// What a tile's code is made for.
struct Kind {
  Codes codes;
  int span = kGroupColumns;  // columns of one dot product
  bool widened = false;      // one of many tiles
  bool power_of_two = false;

  constexpr int bits() const { return WeightFormat{codes}.bits(); }
  constexpr int level_bits() const { return codes == Codes::kTable4 ? 8 : bits(); }
  // As many vectors of outputs as leave registers for the operands.
  constexpr int Vectors(int rows) const {
    const int for_levels = kHasDots && codes == Codes::kInt8 ? 1 : 2;
    int vectors = 4;
    while (vectors * (rows + for_levels) + 4 > HWY_REGISTERS) vectors /= 2;
    return vectors;
  }
  // A lone tile has to fetch every cache line of a group's codes and of its share of the scales.
  constexpr int FetchesPerStrip(int vectors) const {
    return DivideUp((widened ? 3 : bits() + 1) * vectors * kLanes, 16);
  }
  constexpr int Fetches(int vectors, int quad) const {
    return FetchesPerStrip(vectors) * (quad + 1) / kQuads - FetchesPerStrip(vectors) * quad / kQuads;
  }
};

// The dot product of some quads of levels and of inputs, for a vector of outputs.
template <int kLevelBits, bool kNative = kHasDots>
class Dots {
 public:
  HWY_INLINE void Start(Ints start) { sum_ = start; }
  template <class Values>
  HWY_INLINE void Add(Bytes levels, Values values, int /*quad*/) {
    sum_ = hn::SumOfMulQuadAccumulate(hn::DFromV<Ints>(), levels, values, sum_);
  }
  HWY_INLINE Ints Sum(Ints /*start*/) const { return sum_; }

 private:
  Ints sum_;
};

// Pairs of products are summed in 16 bits for as long as they cannot overflow. Levels of 8 bits would at
// once, so their middle is taken off first, and their signs move to the inputs.
template <int kLevelBits>
class Dots<kLevelBits, false> {
 public:
  HWY_INLINE void Start(Ints /*start*/) { sum_ = hn::Zero(kI32); }
  template <class Values>
  HWY_INLINE void Add(Bytes levels, Values values, int quad) {
    if constexpr (kLevelBits == 8) {
      const auto centred = hn::BitCast(kI8, levels ^ hn::Set(kU8, 0x80));
      levels = hn::BitCast(kU8, hn::Abs(centred));
      values = hn::IfNegativeThenNegOrUndefIfZero(centred, values);
    }
    const auto pairs = hn::SatWidenMulPairwiseAdd(kI16, levels, values);
    pairs_ = quad % kRun == 0 ? pairs : pairs_ + pairs;
    if ((quad + 1) % kRun == 0) sum_ += hn::WidenMulPairwiseAdd(kI32, pairs_, hn::Set(kI16, 1));
  }
  HWY_INLINE Ints Sum(Ints start) const { return kLevelBits == 8 ? sum_ : sum_ + start; }

 private:
  static constexpr int kRun = std::max(128 >> kLevelBits, 1);

  hn::Vec<decltype(kI16)> pairs_;
  Ints sum_;
};

// Adds one span of one group to a strip of the tile's outputs.
template <Kind kKind, int kRows, int kVectors>
HWY_INLINE void AddSpan(const Tile& tile, int group, int part, int output, const std::byte*& fetch,
                        int fetch_step) {
  constexpr int kParts = kGroupColumns / kKind.span, kSpanQuads = kKind.span / 4;
  const auto start = [&](int row) HWY_ATTR {
    const Ints plain = hn::Set(kI32, tile.in[row].starts[2 * group + part]);
    return kKind.power_of_two ? plain + hn::BitCast(kI32, Splat(tile.in[row].carriers[group])) : plain;
  };
  Dots<kKind.level_bits()> dots[kRows][kVectors];
  HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
    HWY_UNROLL(4) for (auto& dot : dots[row]) dot.Start(start(row));
  }

  const uint32_t* codes = tile.codes + group * kKind.bits() * kPanelWidth + output;
  HWY_UNROLL(8) for (int quad = part * kSpanQuads; quad < (part + 1) * kSpanQuads; ++quad) {
    const int fetches = kKind.Fetches(kVectors, quad);
    HWY_UNROLL(8) for (int i = 0; i < fetches; ++i, fetch += fetch_step) {
      __builtin_prefetch(fetch, 0, kKind.widened ? 2 : 0);
    }
    Bytes levels[kVectors];
    HWY_UNROLL(4)
    for (int i = 0; i < kVectors; ++i) levels[i] = LevelsOfQuad<kKind.codes>(codes + i * kLanes, quad);
    HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
      float word;
      hwy::CopyBytes<sizeof(word)>(tile.in[row].values + group * kGroupColumns + quad * 4, &word);
      HWY_UNROLL(4)
      for (int i = 0; i < kVectors; ++i) dots[row][i].Add(levels[i], hn::BitCast(kI8, Splat(word)), quad);
    }
  }

  Floats scales[kVectors];
  HWY_UNROLL(4) for (int i = 0; i < kVectors; ++i) {
    scales[i] = Get(tile.scales->scales[group * kParts + part] + output + i * kLanes);
  }
  HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
    const Floats factor =
        Splat(kKind.power_of_two ? tile.in[row].carriers[group] : tile.in[row].scales[group]);
    const Ints first = start(row);
    float* sums = tile.sums + row * kPanelWidth + output;
    HWY_UNROLL(4) for (int i = 0; i < kVectors; ++i) {
      const Ints dot = dots[row][i].Sum(first);
      // Both are exact where scales are powers of two.
      const Floats scaled =
          kKind.power_of_two ? hn::BitCast(kF32, dot) - factor : hn::ConvertTo(kF32, dot) * factor;
      Put(hn::MulAdd(scaled, scales[i], Get(sums + i * kLanes)), sums + i * kLanes);
    }
  }
}

// A small product of its own, of the inputs' sums.
template <int kRows>
HWY_NOINLINE void AddBiases(const Tile& tile) {
  constexpr int kVectors = Kind{Codes::kInt8}.Vectors(kRows);
  for (int output = 0; output < kPanelWidth; output += kVectors * kLanes) {
    Floats sums[kRows][kVectors];
    const auto for_each_sum = [&](auto visit) HWY_ATTR {
      HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
        HWY_UNROLL(4) for (int i = 0; i < kVectors; ++i) visit(sums[row][i], row, output + i * kLanes);
      }
    };
    float* const stored = tile.sums;
    for_each_sum([&](Floats& sum, int row, int i) HWY_ATTR { sum = Get(stored + row * kPanelWidth + i); });
    for (int group = 0; group < tile.biases; ++group) {
      for_each_sum([&](Floats& sum, int row, int i) HWY_ATTR {
        sum = hn::MulAdd(Splat(tile.in[row].sums[group]), Get(tile.scales->biases[group] + i), sum);
      });
    }
    for_each_sum([&](Floats& sum, int row, int i) HWY_ATTR { Put(sum, stored + row * kPanelWidth + i); });
  }
}

template <Kind kKind, int kRows>
void MultiplyTile(const Tile& shared) {
  constexpr int kVectors = kKind.Vectors(kRows), kStrips = kPanelWidth / kLanes / kVectors;
  const Tile tile = shared;  // out of the stores' reach
  const int fetch_step = DivideUp(tile.fetch_per_group, kStrips * kKind.FetchesPerStrip(kVectors));
  for (int group = 0; group < tile.groups; ++group) {
    const std::byte* fetch = tile.fetch + group * tile.fetch_per_group;
    HWY_UNROLL(1) for (int output = 0; output < kPanelWidth; output += kVectors * kLanes) {
      AddSpan<kKind, kRows, kVectors>(tile, group, 0, output, fetch, fetch_step);
      if (kKind.span < kGroupColumns)
        AddSpan<kKind, kRows, kVectors>(tile, group, 1, output, fetch, fetch_step);
    }
  }
  if (tile.biases > 0) AddBiases<kRows>(shared);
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

// Indexed by the number of rows.
using Tiles = std::array<void (*)(const Tile&), kMostRows + 1>;

template <Kind kKind>
constexpr Tiles kTiles = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  constexpr int kFewestRows = kKind.widened ? kManyRows / DivideUp(kManyRows, kMostRows) : 1;
  return Tiles{MultiplyTile<kKind, std::max(kIndex, kFewestRows)>...};
}(std::make_integer_sequence<int, kMostRows + 1>());

struct Method {
  const Tiles* tiles;
  void (*widen)(const uint32_t* codes, int groups, uint32_t* levels) = nullptr;
};

template <Codes kCodes, int kSpan = kGroupColumns>
Method MethodFor(int rows, bool power_of_two) {
  if constexpr (kHasDots) {
    if (rows >= kManyRows) {
      return {power_of_two ? &kTiles<Kind{Codes::kInt8, kSpan, true, true}>
                           : &kTiles<Kind{Codes::kInt8, kSpan, true}>,
              kCodes == Codes::kInt8 ? nullptr : Widen<kCodes>};
    }
  }
  return {&kTiles<Kind{kCodes, kSpan}>};
}

Method MethodFor(const IntegerProduct& product) {
  using enum Codes;
  static constexpr Method (*kByCodes[])(int, bool) = {
      MethodFor<kInt4>, MethodFor<kInt5>, MethodFor<kInt6, 16>, MethodFor<kInt8>, MethodFor<kTable4>};
  return kByCodes[static_cast<int>(product.format.codes) - static_cast<int>(kInt4)](
      product.in.columns, ScalesByPowersOfTwo(product.format, product.phase));
}

void MultiplySlices(const IntegerProduct& product, absl::FunctionRef<void(int, int)> done) {
  constexpr int kLookAhead = 4 << 10, kTilesPerCall = 4;
  const WeightFormat format = product.format;
  const Method method = MethodFor(product);
  const int rows = product.in.columns, tiles = DivideUp(rows, kMostRows);
  const int fewest = rows / tiles, with_more = rows % tiles;
  SliceScales scales;
  alignas(64) uint32_t levels[kSliceGroups * kQuads * kPanelWidth];
  const std::byte* slice = product.panel;
  for (int column = 0; column < product.columns; column += kSliceColumns) {
    const int columns = std::min(kSliceColumns, product.columns - column);
    const int bytes = IntegerPanelBytes(format, columns), groups = columns / kGroupColumns;
    const auto* words = reinterpret_cast<const uint32_t*>(slice);
    Tile tile = {.in = product.in[column / kSliceColumns],
                 .codes = words + ScaleLines(format, columns) * kPanelWidth,
                 .scales = &scales,
                 .groups = groups,
                 .biases = HasBiases(format.scaling) ? DivideUp(columns, format.group()) : 0,
                 .sums = product.sums,
                 .fetch = slice + kLookAhead + (tiles > 1 ? bytes : bytes / groups),
                 .fetch_per_group = DivideUp(bytes, tiles * groups)};
    DecodeScales(format, words, columns, scales);
    if (method.widen != nullptr) {
      method.widen(tile.codes, groups, levels);
      tile.codes = levels;
    }
    for (int i = 0, row = 0, reported = 0; i < tiles; ++i) {
      const int count = fewest + (i < with_more);
      for (int j = 0; column == 0 && j < count * kPanelWidth; j += kLanes) Put(Splat(0), tile.sums + j);
      (*method.tiles)[count](tile);
      tile.in += count;
      tile.sums += count * kPanelWidth;
      tile.fetch += tile.fetch_per_group * groups;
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
