// The product for many rows: tiles of 128 weight rows by 32 to 256 tokens, through shared memory.
#pragma once

#include "kernels/batch.h"
#include "kernels/cuda/product.h"
#include "kernels/cuda/stream.h"

namespace mekong::kernels::cuda {

// Some of the tokens that chose one expert.
struct ExpertTile {
  int expert;
  int first;  // in Routes::pairs
  int tokens;
};

// Made on the device. A pair is one of a row's choices, and is also the row of the output.
struct Routes {
  const ExpertTile* tiles = nullptr;
  const int* tile_count = nullptr;
  const int* pairs = nullptr;
  int pairs_per_input = 1;  // pair p reads input row p / pairs_per_input
  int most_tiles = 0;
};

// It is empty if `out` has no columns.
struct Product {
  PackedWeight weight;
  Matrix<const Bf16> in;
  Output out;
  // Prefill must have one slice. With several groups, `out` is [groups * in.rows, weight.rows] floats.
  SumOrder order;
};

// The tile that suits about `tokens` tokens for each matrix.
int TileTokens(Phase phase, int tokens, const Gpu& gpu);

// Computes both: `dense` for every row, and `routed` as `routes` say, whose tiles have up to `tile_tokens`.
void EnqueueTiled(Phase phase, int tile_tokens, const Product& dense, const Product& routed,
                  const Routes& routes, Stream& stream);

inline constexpr int kStreamedTileTokens = 8;

// The same bits as EnqueueTiled gives in decode, for tiles of that size. Both have as many slices, in one
// group.
void EnqueueStreamedTiles(int average_tokens, const Product& dense, const Product& routed,
                          const Routes& routes, Stream& stream);

}  // namespace mekong::kernels::cuda
