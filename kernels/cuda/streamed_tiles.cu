// Sorted experts with integer weights and few tokens each. Staging such small weights in shared memory would
// take more instructions than decoding them, so each tile of 8 tokens streams its expert.
#include "kernels/cuda/streamed_product.h"
#include "kernels/cuda/tiled_product.h"

namespace mekong::kernels::cuda {
namespace {

struct Products {
  Product of[2];  // the dense one, then the routed one
  int dense_tiles;
  int slices;  // of both
  int block_strips;
};

struct Memory {
  SliceSums<1> slices;
  int output_rows[kStreamedTileTokens];
  int tokens;
};

// The grid is runs of strips by tiles, with a warp for each slice of each strip.
__global__ void __maxnreg__(96)
    StreamedTilesKernel(const __grid_constant__ Products all, const __grid_constant__ Routes routes) {
  auto& memory = Shared<Memory>();
  const int index = blockIdx.y - all.dense_tiles;
  const bool routed = index >= 0;
  const Product& product = all.of[routed];
  const int first_strip = blockIdx.x * all.block_strips;
  if (first_strip * product.weight.StripOutputs() >= product.out.columns) return WaitForPreviousKernel();

  ExpertTile tile = {0, static_cast<int>(blockIdx.y) * kStreamedTileTokens};
  tile.tokens = min(kStreamedTileTokens, product.in.rows - tile.first);
  if (routed) {
    WaitForPreviousKernel();
    tile = routes.tiles[index];
    if (index >= *routes.tile_count) return;
  }
  int row = tile.first + min(Lane() / 4, tile.tokens - 1);
  if (routed) row = routes.pairs[row];

  // The row is first needed when the weights are on their way.
  Matrix<const Bf16> in = {nullptr, 1};
  const auto find_input = [&] {
    WaitForPreviousKernel();
    if (threadIdx.x < kWarpSize && Lane() % 4 == 0) memory.output_rows[Lane() / 4] = row;
    if (threadIdx.x == 0) memory.tokens = tile.tokens;
    in.data = product.in[routed ? static_cast<unsigned>(row) / routes.pairs_per_input : row];
  };
  const unsigned slices = all.slices;
  const Strip strip = {product.weight, tile.expert, static_cast<int>(first_strip + Warp() / slices)};
  VisitCodes<true>(product.weight.format.codes, [&](auto codes) {
    StreamOwnSlice<codes.value, 1>(strip, product.order, Warp() % slices, in, memory.slices, find_input);
  });
  __syncthreads();

  if (Warp() >= all.block_strips) return;
  const float4 sums = JoinSlices<1>(memory.slices + Warp() * slices, product.order, 0);
  WriteSums(sums, first_strip + Warp(), product.weight.swiglu, product.out,
            [&](int token) { return token < memory.tokens ? memory.output_rows[token] : -1; });
}

}  // namespace

void EnqueueStreamedTiles(int average_tokens, const Product& dense, const Product& routed,
                          const Routes& routes, Stream& stream) {
  // Small blocks hide each other's start. Larger ones share their inputs, which in a full tile outweigh a
  // strip.
  const int warps = average_tokens > kStreamedTileTokens / 2 ? 8 : 4;
  const int slices = routed.order.slices, block_strips = max(1, warps / slices);
  const int dense_tiles = dense.out.columns > 0 ? DivideUp(dense.in.rows, kStreamedTileTokens) : 0;
  const int strips = DivideUp(max(dense.out.columns, routed.out.columns), routed.weight.StripOutputs());
  const dim3 blocks(DivideUp(strips, block_strips), dense_tiles + routes.most_tiles);
  stream.Launch(StreamedTilesKernel, {blocks, block_strips * slices * kWarpSize, sizeof(Memory)},
                Products{{dense, routed}, dense_tiles, slices, block_strips}, routes);
}

}  // namespace mekong::kernels::cuda
