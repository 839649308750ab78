// The product for few rows, whose speed is that of reading the weights: they go straight to registers, and
// the first of them are on their way before the previous kernel has ended.
#pragma once

#include "kernels/cuda/product.h"

namespace mekong::kernels::cuda {

inline constexpr int kMaxSlices = 16;

struct Strip {
  PackedWeight weight;
  int matrix;
  int index;
};

// One warp multiplies `steps` steps of a strip, from `first` on, by up to 8 * kTiles rows. It keeps kDepth
// steps of weights in flight, and calls WaitForPreviousKernel().
template <bool kFp8, int kTiles, int kDepth>
__device__ void StreamSlice(const Strip& strip, int first, int steps, Matrix<const Bf16> in,
                            float (&sums)[kTiles][4]) {
  using Weights = WeightStep<kFp8>;
  const int g = Lane() / 4, row = strip.index * kStripRows;
  const std::byte* values =
      strip.weight.Values(strip.matrix, row) + first * Weights::kPanels * kPanelBytes + 16 * Lane();
  const float* scales = strip.weight.Scale(strip.matrix, row + g);
  const auto load_weights = [&](Weights& to, int step) {
    if (step >= steps) return;
#pragma unroll
    for (int i = 0; i < 2 * Weights::kPanels; ++i) {
      to.chunks[i / 2][i % 2] = LoadWeights(values + (2 * Weights::kPanels * step + i) * (kPanelBytes / 2));
    }
    if constexpr (kFp8) to.scales = Load<float2>(scales + (first + step) / 2 * kStripRows);
  };
  // Lanes past the last row repeat it, which costs no traffic.
  const auto load_inputs = [&](InputStep<kFp8>(&to)[kTiles], int step) {
    if (step >= steps) return;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const Bf16* columns = in[min(i / 2 * 8 + g, in.rows - 1)] + (first + step) * kStepColumns;
      to[i / 2].chunks[i % 2] = Load<uint4>(columns + 8 * InputStep<kFp8>::Chunk(i % 2));
    }
  };

  static_assert(kDepth % 2 == 0);
  Weights weights[kDepth] = {};
  InputStep<kFp8> inputs[2][kTiles] = {};
#pragma unroll
  for (int i = 0; i < kDepth; ++i) load_weights(weights[i], i);
  WaitForPreviousKernel();
  load_inputs(inputs[0], 0);
  load_inputs(inputs[1], 1);
#pragma unroll 1
  for (int step = 0; step < steps; step += kDepth) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (step + i >= steps) break;
      const WeightOperand<kFp8> operand(weights[i]);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) operand.Multiply(inputs[i % 2][tile], sums[tile]);
      load_weights(weights[i], step + i + kDepth);
      load_inputs(inputs[i % 2], step + i + 2);
    }
  }
}

template <int kTiles>
using SliceSums = float4[kMaxSlices][kTiles][kWarpSize];

__device__ inline float4 Plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// A block with a warp for each slice writes one strip's outputs.
template <bool kFp8, int kTiles>
__device__ void StreamStrip(const Strip& strip, SumOrder order, Matrix<const Bf16> in, const Output& out,
                            SliceSums<kTiles>& slices) {
  float sums[kTiles][4] = {};
  const int first = Warp() * order.slice_steps;
  // Either depth is 128 bytes a thread.
  StreamSlice<kFp8, kTiles, kFp8 ? 4 : 2>(strip, first, min(order.slice_steps, strip.weight.steps - first),
                                          in, sums);
#pragma unroll
  for (int i = 0; i < kTiles; ++i)
    slices[Warp()][i][Lane()] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
  __syncthreads();

  for (int tile = Warp(); tile < kTiles; tile += order.slices) {
    float4 total = {};
    for (int slice = 0; slice < order.slices;) {
      float4 group = {};
      const int end = min(slice + order.group_slices, order.slices);
      for (; slice < end; ++slice) group = Plus(group, slices[slice][tile][Lane()]);
      total = Plus(total, group);
    }
    const auto write = [&](int row, float top, float bottom) {
      if (row >= in.rows) return;
      const int column = strip.index * strip.weight.StripOutputs() + Lane() / 4;
      out.Write(row, column, strip.weight.swiglu ? Swiglu(top, bottom) : top);
      if (!strip.weight.swiglu) out.Write(row, column + 8, bottom);
    };
    write(8 * tile + Lane() % 4 * 2, total.x, total.z);
    write(8 * tile + Lane() % 4 * 2 + 1, total.y, total.w);
  }
}

}  // namespace mekong::kernels::cuda
