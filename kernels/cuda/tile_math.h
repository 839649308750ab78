// The ways to multiply the tiles that tiled_product.cu brings into shared memory, a stage at a time.
//
// A stage has 128 bytes of each token and kPanels panels of each strip. Chunk c of a 128-byte row r lies at
// c ^ Swizzle(r). A warp ends with the `sums` of kStrips strips by kTiles times 8 tokens. Narrow
// takes the tiles that it can hold, such as an expert's last, and gives the same bits.
#pragma once

#include "kernels/cuda/product.h"

namespace mekong::kernels::cuda {

inline constexpr int kTileThreads = 256;
inline constexpr int kStageRowBytes = 128;

struct Stage {
  __device__ float2 Scales(int strip) const {
    return Load<float2>(scales + strip * kStripRows + Lane() / 4 * 2);
  }

  const std::byte* weights;
  const std::byte* inputs;
  const float* scales;
};

// With mma.sync and bf16 inputs: all of decode, and prefill on GPUs other than Hopper.
template <bool kFp8Weights, int kTileTokens>
struct WarpMath {
  static constexpr bool kFp8 = kFp8Weights, kFp8Inputs = false;
  static constexpr int kTokens = kTileTokens, kPanels = WeightStep<kFp8>::kPanels;
  static constexpr int kStrips = kTokens == 128 ? 2 : 1, kTiles = kTokens / 8 / kStrips;
  static constexpr int kStages =
      97 * 1024 / (kTokens * kStageRowBytes + kTileRows * (kPanels * kPanelRowBytes + 4 * kFp8));
  static constexpr int kBusyStages = 1;
  static constexpr int kBlocksPerSm = kTokens == 128 ? 1 : 2;
  static constexpr bool kMemoryBound = kTokens < 128;
  using Narrow = WarpMath;

  // Neighbouring rows then miss each other's banks with either format's chunks.
  __device__ static int Swizzle(int row) { return row % 2 * 5; }
  __device__ static int FirstStrip() { return Warp() / kStrips * kStrips; }
  __device__ static int FirstToken() { return Warp() % kStrips * kTiles * 8; }
  __device__ static void Publish() {}

  __device__ WarpMath(int tokens, SumOrder order)
      : tokens_(tokens), slice_steps_(order.slice_steps), steps_left_(order.slice_steps) {}

  __device__ void Start(const Stage& /*stage*/) {}

  __device__ void Finish(const Stage& stage) {
    const WeightOperand<kFp8> first = ReadWeights(stage, FirstStrip());
    const WeightOperand<kFp8> last = ReadWeights(stage, FirstStrip() + kStrips - 1);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      // An expert's tile is often nearly empty. Larger tiles ask seldom, so that their products overlap.
      if ((kTokens == 32 || (kTokens == 128 && tile == kTiles / 2)) && FirstToken() + 8 * tile >= tokens_)
        break;
      const int token = FirstToken() + 8 * tile + Lane() / 4;
      InputStep<kFp8> in;
#pragma unroll
      for (int i = 0; i < 2; ++i) in.chunks[i] = ReadChunk(stage.inputs, token, InputStep<kFp8>::Chunk(i));
      first.Multiply(in, slice_[0][tile]);
      if constexpr (kStrips == 2) last.Multiply(in, slice_[1][tile]);
    }
    if (--steps_left_ == 0) End();
  }

  __device__ void End() {
    steps_left_ = slice_steps_;
#pragma unroll
    for (int i = 0; i < kStrips * kTiles * 4; ++i) {
      float& slice = slice_[i / 4 / kTiles][i / 4 % kTiles][i % 4];
      sums[i / 4 / kTiles][i / 4 % kTiles][i % 4] += slice;
      slice = 0;
    }
  }

  float sums[kStrips][kTiles][4] = {};

 private:
  __device__ static uint4 ReadChunk(const std::byte* rows, int row, int chunk) {
    return Load<uint4>(rows + row * kStageRowBytes + 16 * (chunk ^ Swizzle(row)));
  }

  __device__ static WeightOperand<kFp8> ReadWeights(const Stage& stage, int strip) {
    WeightStep<kFp8> step = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = strip * kStripRows + 8 * half + Lane() / 4;
      if constexpr (kFp8) {
        step.chunks[0][half] = Load<uint4>(stage.weights + row * kPanelRowBytes + 16 * (Lane() % 4));
      } else {
        step.chunks[0][half] = ReadChunk(stage.weights, row, Lane() % 4);
        step.chunks[1][half] = ReadChunk(stage.weights, row, Lane() % 4 + 4);
      }
    }
    return {step, kFp8 ? stage.Scales(strip) : float2{}};
  }

  float slice_[kStrips][kTiles][4] = {};
  int tokens_, slice_steps_, steps_left_;
};

// With wgmma, for prefill on Hopper. Each of the two warpgroups takes 64 weight rows. FP8 weights meet inputs
// that were rounded to FP8 too.
template <bool kFp8Weights, int kTileTokens>
struct WarpgroupMath {
  static constexpr bool kFp8 = kFp8Weights, kFp8Inputs = kFp8;
  static constexpr int kTokens = kTileTokens, kPanels = 2;
  static constexpr int kStrips = 1, kTiles = kTokens / 8;
  // The tensor cores are kept busy by a second block where one fits, or else by a second stage.
  static constexpr int kBlocksPerSm = kTokens <= 128 && !kFp8 ? 2 : 1;
  static constexpr int kBusyStages = kTokens == 256 ? 2 : 1;
  static constexpr int kStages = 192 * 1024 / kBlocksPerSm / ((kTokens + kTileRows) * kStageRowBytes);
  static constexpr bool kMemoryBound = false;
  using Narrow = WarpgroupMath<kFp8, kTokens == 128 ? 64 : kTokens>;

  __device__ static int Swizzle(int row) { return row % 8; }
  __device__ static int FirstStrip() { return Warp(); }
  __device__ static int FirstToken() { return 0; }
  __device__ static void Publish() { PublishToWarpgroups(); }

  __device__ WarpgroupMath(int /*tokens*/, SumOrder /*order*/) {}

  __device__ void Start(const Stage& stage) {
    const std::byte* weights = stage.weights + Warp() / 4 * 64 * kStageRowBytes;
    BeginWarpgroupMmas(Target());
#pragma unroll
    for (int byte = 0; byte < kStageRowBytes; byte += 32) {
      const uint64_t a = Descriptor(weights, byte), b = Descriptor(stage.inputs, byte);
      if constexpr (kFp8) {
        WarpgroupMmaFp8(unscaled_, a, b, /*accumulate=*/byte > 0);
      } else {
        WarpgroupMma(sums[0], a, b);
      }
    }
    CommitWarpgroupMmas();
  }

  __device__ void Finish(const Stage& stage) {
    WaitForWarpgroupMmas<kBusyStages - 1>(Target());
    if constexpr (kFp8) {
      const auto scales = stage.Scales(Warp());
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        WeightOperand<true>::AddScaled(unscaled_[tile], scales, sums[0][tile]);
    }
  }

  __device__ void End() { WaitForWarpgroupMmas<0>(Target()); }

  float sums[kStrips][kTiles][4] = {};

 private:
  __device__ auto& Target() {
    if constexpr (kFp8) {
      return unscaled_;
    } else {
      return sums[0];
    }
  }

  float unscaled_[kFp8 ? kTiles : 1][4] = {};
};

}  // namespace mekong::kernels::cuda
