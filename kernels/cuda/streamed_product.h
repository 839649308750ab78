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

// One warp multiplies `steps` steps of a strip, from the even step `first` on, by up to 8 * kTiles rows. It
// keeps 128 bytes of weights in flight in each lane, and calls WaitForPreviousKernel().
template <bool kFp8, int kTiles>
__device__ void StreamSlice(const Strip& strip, int first, int steps, Matrix<const Bf16> in,
                            float (&sums)[kTiles][4]) {
  using Weights = WeightStep<kFp8>;
  constexpr int kStepBytes = Weights::kPanels * kPanelBytes;
  constexpr int kDepth = 4 / Weights::kPanels;  // steps
  const int g = Lane() / 4, row = strip.index * kStripRows;

  // The pointers advance, and `step` counts from them.
  const std::byte* values = strip.weight.Values(strip.matrix, row) + first * kStepBytes + 16 * Lane();
  const float* scales = strip.weight.Scale(strip.matrix, row + g, first / 2);
  const Bf16* columns[kTiles];
  Weights weights[kDepth];
  float2 block_scales[kDepth / 2];
  InputStep<kFp8> inputs[2][kTiles];
  const auto load_weights = [&](int step) {
    Weights& to = weights[step % kDepth];
#pragma unroll
    for (int i = 0; i < 2 * Weights::kPanels; ++i) {
      to.chunks[i / 2][i % 2] = LoadWeights(values + step * kStepBytes + i * (kPanelBytes / 2));
    }
    // Two steps share their scales, which come with the second, when the ones before are no longer needed.
    if (kFp8 && step % 2 == 1) block_scales[step % kDepth / 2] = Load<float2>(scales + step / 2 * kStripRows);
  };
  const auto load_inputs = [&](int step) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int offset = step * kStepColumns + i % 2 * 8 * InputStep<kFp8>::kChunkStride;
      inputs[step % 2][i / 2].chunks[i % 2] = Load<uint4>(columns[i / 2] + offset);
    }
  };

#pragma unroll
  for (int step = 0; step < kDepth; ++step) {
    if (step < steps) load_weights(step);
  }
  WaitForPreviousKernel();
  if (steps <= 0) return;
  // Lanes past the last row repeat it, which costs no traffic.
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    columns[tile] = in[min(8 * tile + g, in.rows - 1)] + first * kStepColumns + 8 * InputStep<kFp8>::Chunk(0);
  }
  load_inputs(0);
  if (steps > 1) load_inputs(1);

#pragma unroll 1
  while (true) {
#pragma unroll
    for (int step = 0; step < kDepth; ++step) {
      const WeightOperand<kFp8> operand(weights[step], kFp8 ? block_scales[step / 2] : float2{});
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) operand.Multiply(inputs[step % 2][tile], sums[tile]);
      if (step + 1 == steps) return;
      if (step + kDepth < steps) load_weights(step + kDepth);
      if (step + 2 < steps) load_inputs(step + 2);
    }
    steps -= kDepth;
    values += kDepth * kStepBytes;
    scales += kDepth / 2 * kStripRows;
#pragma unroll
    for (const Bf16*& pointer : columns) pointer += kDepth * kStepColumns;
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
  StreamSlice<kFp8, kTiles>(strip, first, min(order.slice_steps, strip.weight.steps - first), in, sums);
#pragma unroll
  for (int i = 0; i < kTiles; ++i)
    slices[Warp()][i][Lane()] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
  __syncthreads();

  for (int tile = Warp(); tile < kTiles; tile += order.slices) {
    float4 total = {}, group = {};
#pragma unroll 4
    for (int slice = 0, end = order.group_slices; slice < order.slices; ++slice) {
      if (slice == end) total = Plus(total, group), group = {}, end += order.group_slices;
      group = Plus(group, slices[slice][tile][Lane()]);
    }
    total = Plus(total, group);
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
