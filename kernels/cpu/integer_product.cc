#include "kernels/cpu/integer_product.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/integer_product.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "kernels/cpu/byte_dots-inl.h"
#include "kernels/cpu/integer_decoders-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE {
namespace {

// A few rows of one slice.
struct Tile {
  const RoundedSlice* in;
  const uint32_t* codes;
  const SliceScales* scales;
  int spans;
  int biases;  // how many
  bool rescale;
  float* sums;
  const std::byte* fetch;
  int fetch_per_span;  // bytes
};

// What a tile's code is made for.
struct Kind {
  Codes codes;
  int span = kGroupColumns;   // columns of one dot product
  bool power_of_two = false;  // it counts on such scales, and gives the same bits as a tile that does not
  bool many = false;          // it is one of many, with nothing to decode and so with registers for its sums

  constexpr int bits() const { return WeightFormat{codes}.bits(); }
  constexpr int level_bits() const { return codes == Codes::kTable4 ? 8 : bits(); }
  constexpr int most_rows() const { return many ? 3 : kHasDots ? 6 : 4; }
  // Short loops keep the prefetches evenly paced, and plain additions in their order and in registers. Codes
  // with higher bits are unrolled, for their shifts to be constants.
  constexpr int unrolled_quads() const { return kHasDots && (many || bits() % 4 != 0) ? span / 4 : 2; }
};

// Vectors of outputs that a tile takes at a time. Zen 5 loses a sixth of its rate with more than 12 sums.
constexpr int TileVectors(int rows) { return rows <= (HWY_REGISTERS == 32 ? 3 : 1) ? 4 : 2; }

template <int kRows, class Visit>
HWY_INLINE void ForEachSum(Visit visit) {
  constexpr int kVectors = TileVectors(kRows);
  HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
    HWY_UNROLL(4) for (int i = 0; i < kVectors; ++i) visit(row, i);
  }
}

// Multiplies one span for a strip of outputs. Calls `fetch` for each two quads, and `add` with the two
// factors of each term.
template <Kind kKind, int kRows, class Fetch, class Add>
HWY_INLINE void MultiplySpan(const Tile& tile, size_t span, size_t output, Fetch fetch, Add add) {
  constexpr size_t kVectors = TileVectors(kRows), kSpanQuads = kKind.span / 4,
                   kUnrolled = kKind.unrolled_quads();
  const size_t group = span / (kGroupColumns / kKind.span);
  const auto start = [&](int row) HWY_ATTR {
    const Ints plain = hn::Set(kI32, tile.in[row].starts[span]);
    return kKind.power_of_two ? plain + hn::BitCast(kI32, Splat(tile.in[row].carriers[group])) : plain;
  };
  Dots<kKind.level_bits(), !kKind.many> dots[kRows][kVectors];
  ForEachSum<kRows>([&](int row, int i) HWY_ATTR { dots[row][i].Start(start(row)); });

  const uint32_t* codes =
      tile.codes + span * (kKind.bits() * kKind.span / kGroupColumns) * kPanelWidth + output;
  HWY_UNROLL(1) for (size_t first = 0; first < kSpanQuads; first += kUnrolled) {
    HWY_UNROLL(8) for (size_t next = 0; next < kUnrolled; ++next) {
      if (next % 2 == 0) fetch();
      Bytes levels[kVectors];
      HWY_UNROLL(4)
      for (size_t i = 0; i < kVectors; ++i)
        levels[i] = LevelsOfQuad<kKind.codes>(codes, first, next, i * kLanes);
      ForEachSum<kRows>([&](int row, int i) HWY_ATTR {
        dots[row][i].Add(levels[i], SplatQuad(tile.in[row].values + span * kKind.span + (first + next) * 4),
                         next % 2);
      });
    }
  }

  Floats scales[kVectors];
  HWY_UNROLL(4)
  for (size_t i = 0; i < kVectors; ++i) scales[i] = Get(tile.scales->scales[span] + output + i * kLanes);
  HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
    const Floats factor =
        Splat(kKind.power_of_two ? tile.in[row].carriers[group] : tile.in[row].scales[group]);
    const Ints first = start(row);
    HWY_UNROLL(4) for (size_t i = 0; i < kVectors; ++i) {
      const Ints dot = dots[row][i].Sum(first);
      add(row, i, kKind.power_of_two ? hn::BitCast(kF32, dot) - factor : hn::ConvertTo(kF32, dot) * factor,
          scales[i]);
    }
  }
}

// Takes a strip's sums into registers for `multiply` to add to. Then adds the biases, as a small product of
// the inputs' sums, and ends the slice.
template <int kRows, class Multiply>
HWY_INLINE void CompleteStrip(const Tile& tile, size_t output, Multiply multiply) {
  Floats sums[kRows][TileVectors(kRows)];
  const auto stored = [&](int row, int i) { return tile.sums + row * kPanelWidth + output + i * kLanes; };
  ForEachSum<kRows>([&](int row, int i) HWY_ATTR { sums[row][i] = Get(stored(row, i)); });
  multiply(sums);
  for (int group = 0; group < tile.biases; ++group) {
    ForEachSum<kRows>([&](int row, int i) HWY_ATTR {
      const Floats bias = Get(tile.scales->biases[group] + output + i * kLanes);
      sums[row][i] = hn::MulAdd(Splat(tile.in[row].sums[group]), bias, sums[row][i]);
    });
  }
  if (tile.rescale)
    ForEachSum<kRows>([&](int row, int i) HWY_ATTR { sums[row][i] *= Splat(tile.in[row].rescale); });
  ForEachSum<kRows>([&](int row, int i) HWY_ATTR { Put(sums[row][i], stored(row, i)); });
}

// Here and below, the tile is copied so that stores cannot reach it.
template <Kind kKind, int kRows>
  requires(kKind.many)
[[gnu::flatten]] void MultiplyTile(const Tile& shared) {
  const Tile tile = shared;
  const std::byte* next = tile.fetch;
  HWY_UNROLL(1) for (size_t output = 0; output < kPanelWidth; output += TileVectors(kRows) * kLanes) {
    CompleteStrip<kRows>(tile, output, [&](auto& sums) HWY_ATTR {
      const auto add = [&](int row, int i, Floats a, Floats b)
                           HWY_ATTR { sums[row][i] = hn::MulAdd(a, b, sums[row][i]); };
      for (int span = 0; span < tile.spans; ++span) {
        for (; next < tile.fetch + (span + 1) * tile.fetch_per_span; next += kCacheLine)
          __builtin_prefetch(next);
        MultiplySpan<kKind, kRows>(tile, span, output, [] {}, add);
      }
    });
  }
}

template <int kRows>
[[gnu::flatten, gnu::noinline]] void CompleteTile(const Tile& shared) {
  const Tile tile = shared;
  for (size_t output = 0; output < kPanelWidth; output += TileVectors(kRows) * kLanes) {
    CompleteStrip<kRows>(tile, output, [](auto&) {});
  }
}

// Reads the codes in order, and decodes them in registers.
template <Kind kKind, int kRows>
  requires(!kKind.many)
[[gnu::flatten]] void MultiplyTile(const Tile& shared) {
  constexpr int kStrip = TileVectors(kRows) * kLanes;
  // Enough for a lone tile to fetch every cache line of its codes.
  constexpr int kFetches = DivideUp(kKind.bits() * kStrip, kPanelWidth);
  // Where memory is all that holds a tile up, weights stay out of the outer caches.
  constexpr int kLocality = kRows == 1 ? 0 : 3;
  const Tile tile = shared;
  for (int span = 0; span < tile.spans; ++span) {
    const std::byte* next = tile.fetch + span * tile.fetch_per_span;
    const auto fetch = [&] {
      HWY_UNROLL(9)
      for (int i = 0; i < kFetches; ++i, next += kCacheLine) __builtin_prefetch(next, 0, kLocality);
    };
    HWY_UNROLL(1) for (size_t output = 0; output < kPanelWidth; output += kStrip) {
      MultiplySpan<kKind, kRows>(tile, span, output, fetch, [&](int row, int i, Floats a, Floats b) HWY_ATTR {
        float* sum = tile.sums + row * kPanelWidth + output + i * kLanes;
        Put(hn::MulAdd(a, b, Get(sum)), sum);
      });
    }
  }
  if (tile.biases > 0 || tile.rescale) CompleteTile<kRows>(shared);
}

template <Codes kCodes>
void Widen(const uint32_t* codes, int groups, uint32_t* levels) {
  for (int group = 0; group < groups; ++group) {
    for (int output = 0; output < kPanelWidth; output += kLanes) {
      Bytes quads[kQuads];
      HWY_UNROLL(8)
      for (int quad = 0; quad < kQuads; ++quad)
        quads[quad] = LevelsOfQuad<kCodes>(codes + output, 0, quad, 0);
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
  // Q4_K is the commonest format, and its tiles have little to decode, so they serve up to many rows.
  if constexpr (kHasDots && kCodes == Codes::kInt4) {
    if (power_of_two) return {kTiles<Kind{kCodes, kSpan, true}>};
  }
  return {kTiles<Kind{kCodes, kSpan}>};
}

Method MethodFor(const IntegerProduct& product) {
  using enum Codes;
  static constexpr Method (*kByCodes[])(int, bool) = {MethodFor<kInt4, 48>, MethodFor<kInt5, 13>,
                                                      MethodFor<kInt6, 13, 16>, MethodFor<kInt8, 7>,
                                                      MethodFor<kTable4, 24>};
  return kByCodes[static_cast<int>(product.format.codes) - static_cast<int>(kInt4)](
      product.in.columns, product.rounding == Rounding::kPowersOfTwo);
}

// Bytes: enough to cover memory's latency. More would overfill the queue of misses, which drops prefetches.
int64_t LookAhead(WeightFormat format, int rows, int tiles) {
  return (rows <= 2 ? 8 << 10 : 11 << 10) + (tiles > 1 ? IntegerPanelBytes(format, kSliceColumns) : 0);
}

// Decodes the scales and, if the method says so, widens the codes. Returns the first of `tiles` tiles.
Tile BeginSlice(const IntegerProduct& product, const Method& method, int column, int tiles,
                SliceScales& scales, uint32_t* levels) {
  const WeightFormat format = product.format;
  const int columns = std::min(kSliceColumns, product.columns - column), groups = columns / kGroupColumns;
  const int scale_lines = ScaleLines(format, columns),
            spans = format.group() < kGroupColumns ? 2 * groups : groups;
  const std::byte* slice = product.panel + IntegerPanelBytes(format, column);
  const std::byte* fetch = product.stream.Ahead(slice, LookAhead(format, product.in.columns, tiles));
  const auto* words = reinterpret_cast<const uint32_t*>(slice);
  const uint32_t* codes = words + scale_lines * kPanelWidth;
  DecodeScales(format, words, columns, fetch, scales);
  if (method.widen != nullptr) method.widen(codes, groups, levels);
  return {.in = product.in[column / kSliceColumns],
          .codes = method.widen != nullptr ? levels : codes,
          .scales = &scales,
          .spans = spans,
          .biases = HasBiases(format.scaling) ? DivideUp(columns, format.group()) : 0,
          .rescale = product.rounding == Rounding::kPowersOfTwo,
          .sums = product.sums,
          .fetch = fetch + scale_lines * kLineBytes,
          .fetch_per_span = DivideUp(groups * format.bits() * kLineBytes, tiles * spans)};
}

// Cuts the rows into tiles of nearly equal size.
void MultiplySlices(const IntegerProduct& product, absl::FunctionRef<void(int, int)> done) {
  constexpr int kTilesPerCall = 4;
  const Method method = MethodFor(product);
  const int rows = product.in.columns, tiles = DivideUp<int>(rows, method.tiles.size());
  const int fewest = rows / tiles, with_more = rows % tiles;
  SliceScales scales;
  alignas(64) uint32_t levels[kSliceGroups * kQuads * kPanelWidth];
  for (int column = 0; column < product.columns; column += kSliceColumns) {
    Tile tile = BeginSlice(product, method, column, tiles, scales, levels);
    const bool last = column + kSliceColumns >= product.columns;
    for (int i = 0, row = 0, reported = 0; i < tiles; ++i) {
      const int count = fewest + (i < with_more);
      for (int j = 0; column == 0 && j < count * kPanelWidth; j += kLanes) Put(Splat(0), tile.sums + j);
      method.tiles[count - 1](tile);
      tile.in += count;
      tile.sums += count * kPanelWidth;
      tile.fetch += tile.fetch_per_span * tile.spans;
      row += count;
      if (last && (row == rows || (i + 1) % kTilesPerCall == 0)) {
        done(reported, row - reported);
        reported = row;
      }
    }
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
