// The product for few rows, whose speed is that of reading the weights: they go straight to registers, and
// the first of them are on their way before the previous kernel has ended.
#pragma once

#include "kernels/cuda/product.h"

namespace mekong::kernels::cuda {

inline constexpr int kMaxSlices = 16;
// A weight with fewer tiles than this is also split along its columns, so that it fills the GPU.
inline constexpr int kEnoughTiles = 96;
inline constexpr int kMaxGroups = 8;

struct Strip {
  PackedWeight weight;
  int matrix;
  int index;
};

// Calls visit(CodesConstant). A kernel that never meets integers needs fewer registers.
template <bool kIntegers, class Visit>
MEKONG_HOST_DEVICE void VisitCodes(Codes codes, Visit visit) {
  if (codes == Codes::kFp8) return visit(CodesConstant<Codes::kFp8>());
  if constexpr (kIntegers) {
    if (codes != Codes::kBf16) return VisitIntegerCodes(codes, visit);
  }
  visit(CodesConstant<Codes::kBf16>());
}

// So many slices of a row leave each with enough steps to keep its loads in flight.
inline int FullSlices(const PackedWeight& weight, int most) {
  return weight.format.integer() ? min(most, max(1, weight.steps / 8)) : most;
}

// Of a Linear, for any number of rows.
inline SumOrder DecodeOrder(const PackedWeight& weight) {
  const int tiles = weight.rows / kTileRows;
  int groups = 1;
  while (groups < kMaxGroups && groups * tiles < kEnoughTiles) groups *= 2;
  // With at most a strip for each multiprocessor, it takes more warps to keep memory busy.
  return SumOrder::Cut(weight.steps, tiles <= 16 ? kMaxSlices : FullSlices(weight, kMaxSlices / 2), groups);
}

struct PreviousKernel {
  __device__ void operator()() const { WaitForPreviousKernel(); }
};

// One warp multiplies `steps` steps of a strip, from the even step `first` on, by up to 8 * kTiles rows. It
// keeps about 100 bytes of weights or more in flight in each lane, and calls `wait` once before it reads
// `in`.
template <Codes kCodes, int kTiles, class Wait = PreviousKernel>
__device__ void StreamSlice(const Strip& strip, int first, int steps, const Matrix<const Bf16>& in,
                            float (&sums)[kTiles][4], Wait wait = {}) {
  using Weights = WeightStep<kCodes>;
  using Inputs = InputStep<Weights::kFamily>;
  constexpr int kDepth = kCodes == Codes::kBf16 ? 2 : WeightFormat{kCodes}.bits() == 4 ? 6 : 4;  // steps
  constexpr bool kInteger = Weights::kFamily == Family::kInteger;
  const ScaleReader reader(strip.weight.format.scaling, Lane());
  const int block_words = kInteger ? strip.weight.block_words : 1;

  // The pointers advance, and `step` counts from them.
  const std::byte* start = strip.weight.Values(strip.matrix, strip.index) + first * Weights::kBytes;
  const std::byte* chunks = Opaque(start + Weights::ChunkOffset(Lane()));
  const std::byte* bits = start + Weights::BitsOffset(Lane());
  const uint32_t* scales =
      strip.weight.Scales(strip.matrix, strip.index, first / 2) + ScaleReader::OwnPair(block_words);
  const Bf16* columns[kTiles];
  Weights weights[kDepth];
  uint2 scale_words[kDepth / 2];
  Inputs inputs[2][kTiles];
  const auto load_weights = [&](int step) {
    weights[step % kDepth].template Read<LoadWeights>(chunks + step * Weights::kBytes,
                                                      bits + step * Weights::kBytes);
    if (kCodes != Codes::kBf16 && step % 2 == 0) {
      scale_words[step % kDepth / 2] = Load<uint2>(Opaque(scales) + step / 2 * block_words * kStripRows);
    }
  };
  const auto load_inputs = [&](int step) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int offset = step * kStepColumns + i % 2 * 8 * Inputs::kChunkStride;
      inputs[step % 2][i / 2].chunks[i % 2] = Load<uint4>(columns[i / 2] + offset);
    }
  };

#pragma unroll
  for (int step = 0; step < kDepth; ++step) {
    if (step < steps) load_weights(step);
  }
  wait();
  if (steps <= 0) return;
  // Lanes past the last row repeat it, which costs no traffic.
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    columns[tile] = in[min(8 * tile + Lane() / 4, in.rows - 1)] + first * kStepColumns + 8 * Inputs::Chunk(0);
  }
  load_inputs(0);
  if (steps > 1) load_inputs(1);

#pragma unroll 1
  while (true) {
    BlockScales block;
#pragma unroll
    for (int step = 0; step < kDepth; ++step) {
      if (kCodes != Codes::kBf16 && step % 2 == 0) {
        const uint2 own = scale_words[step / 2];
        block.Decode<kCodes>(reader, kInteger ? reader.Gather(own) : ScaleWords{own, own});
      }
      const auto operand = weights[step].Decode(block, step % 2);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) operand.Multiply(inputs[step % 2][tile], sums[tile]);
      if (step + 1 == steps) return;
      if (step + kDepth < steps) load_weights(step + kDepth);
      if (step + 2 < steps) load_inputs(step + 2);
    }
    steps -= kDepth;
    chunks = Opaque(chunks + kDepth * Weights::kBytes);
    bits += kDepth * Weights::kBytes;
    scales += kDepth / 2 * block_words * kStripRows;
#pragma unroll
    for (const Bf16*& pointer : columns) pointer += kDepth * kStepColumns;
  }
}

// A lane's sums from StreamSlice, at their true size.
template <Codes kCodes>
__device__ float4 Finished(const float (&sums)[4]) {
  constexpr float kFactor = kGain<FamilyOf(kCodes)>;
  return {sums[0] * kFactor, sums[1] * kFactor, sums[2] * kFactor, sums[3] * kFactor};
}

template <int kTiles>
using SliceSums = float4[kMaxSlices][kTiles][kWarpSize];

__device__ inline float4 Plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// Leaves the sums of one slice in the warp's place.
template <Codes kCodes, int kTiles, class Wait = PreviousKernel>
__device__ void StreamOwnSlice(const Strip& strip, SumOrder order, int slice, const Matrix<const Bf16>& in,
                               SliceSums<kTiles>& slices, Wait wait = {}) {
  float sums[kTiles][4] = {};
  const int first = slice * order.slice_steps;
  StreamSlice<kCodes, kTiles>(strip, first, min(order.slice_steps, strip.weight.steps - first), in, sums,
                              wait);
#pragma unroll
  for (int i = 0; i < kTiles; ++i) slices[Warp()][i][Lane()] = Finished<kCodes>(sums[i]);
}

template <int kTiles>
__device__ float4 JoinSlices(const float4 (*slices)[kTiles][kWarpSize], SumOrder order, int tile) {
  float4 total = {}, group = {};
#pragma unroll 4
  for (int slice = 0, end = order.group_slices; slice < order.slices; ++slice) {
    if (slice == end) total = Plus(total, group), group = {}, end += order.group_slices;
    group = Plus(group, slices[slice][tile][Lane()]);
  }
  return Plus(total, group);
}

// `row_of` gives the row of `out` for each of a tile's 8 tokens, or -1.
template <class RowOf>
__device__ void WriteSums(float4 sums, int strip, bool swiglu, const Output& out, RowOf row_of) {
  const auto write = [&](int row, float top, float bottom) {
    if (row < 0) return;
    const int column = strip * (swiglu ? kStripRows / 2 : kStripRows) + Lane() / 4;
    out.Write(row, column, swiglu ? Swiglu(top, bottom) : top);
    if (!swiglu) out.Write(row, column + 8, bottom);
  };
  write(row_of(Lane() % 4 * 2), sums.x, sums.z);
  write(row_of(Lane() % 4 * 2 + 1), sums.y, sums.w);
}

// A block with a warp for each slice writes one strip's outputs.
template <Codes kCodes, int kTiles, class Wait = PreviousKernel>
__device__ void StreamStrip(const Strip& strip, SumOrder order, Matrix<const Bf16> in, const Output& out,
                            SliceSums<kTiles>& slices, Wait wait = {}) {
  StreamOwnSlice<kCodes, kTiles>(strip, order, Warp(), in, slices, wait);
  __syncthreads();
  for (int tile = Warp(); tile < kTiles; tile += order.slices) {
    WriteSums(JoinSlices<kTiles>(slices, order, tile), strip.index, strip.weight.swiglu, out,
              [&](int token) { return 8 * tile + token < in.rows ? 8 * tile + token : -1; });
  }
}

}  // namespace mekong::kernels::cuda
