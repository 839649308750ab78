// How the tiled kernels cut their products into items, each a tile of the weight by a tile of the tokens.
#pragma once

#include "kernels/cuda/tiled_product.h"

namespace mekong::kernels::cuda {

// A Product as a kernel sees it, with inputs of either format.
struct Job {
  PackedWeight weight;
  Matrix<const std::byte> in;
  const float* in_scales;  // [rows], for FP8 inputs
  Output out;
  SumOrder order;
  int weight_tiles = 0;
};

// What a block does in one go.
struct Item {
  int matrix;
  int first_row;  // of the weight
  int first_token, tokens;
  int group;
  bool routed;
};

struct Jobs {
  // Chooses the most tokens of an item.
  Jobs& Cut(int tokens) {
    tile_tokens = tokens;
    token_tiles = DivideUp(jobs[0].in.rows, tokens);
    groups = jobs[0].order.Groups();
    dense_items = jobs[0].weight_tiles * token_tiles * groups;
    return *this;
  }
  int MostItems() const { return dense_items + jobs[1].weight_tiles * routes.most_tiles; }

  // These two read the routes, which the previous kernel may have made.
  __device__ int Items() const {
    return dense_items + (jobs[1].weight_tiles > 0 ? *routes.tile_count * jobs[1].weight_tiles : 0);
  }
  __device__ Item At(int index) const {
    return index < dense_items ? DenseItem(index) : RoutedItem(index - dense_items);
  }

  __device__ int OutputRow(const Item& item, int token) const {
    return item.routed ? routes.pairs[item.first_token + token] : item.first_token + token;
  }
  __device__ int InputRow(const Item& item, int output_row) const {
    return item.routed ? static_cast<unsigned>(output_row) / routes.pairs_per_input : output_row;
  }

  Job jobs[2];  // the dense one, then the routed one
  Routes routes;
  int tile_tokens = 0;
  int token_tiles = 0, groups = 0, dense_items = 0;  // of the dense one

 private:
  // Blocks that run together take a band of a few token tiles, so that both operands stay in L2.
  __device__ Item DenseItem(int index) const {
    constexpr int kBand = 8;
    const Job& job = jobs[0];
    const int tile = index / groups;
    const int band = tile / (kBand * job.weight_tiles) * kBand, within = tile - band * job.weight_tiles;
    const int height = min(kBand, token_tiles - band);
    const int first_token = (band + within % height) * tile_tokens;
    const int tokens = min(tile_tokens, job.in.rows - first_token);
    return {0, within / height * kTileRows, first_token, tokens, index % groups, false};
  }

  __device__ Item RoutedItem(int index) const {
    const int weight_tiles = jobs[1].weight_tiles;
    const ExpertTile tile = routes.tiles[index / weight_tiles];
    return {tile.expert, index % weight_tiles * kTileRows, tile.first, tile.tokens, 0, true};
  }
};

// Prefill on Hopper. Both weights are of `family`. Tiles of routed tokens have up to `tile_tokens`.
void EnqueueWarpgroups(Family family, int tile_tokens, Jobs all, Stream& stream);

}  // namespace mekong::kernels::cuda
