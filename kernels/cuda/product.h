// What the two matrix-product kernels share, and so why a decode row has the same bits in both.
//
// Weights are the tensor cores' wide operand: a warp multiplies a strip of them by 8 tokens, 64 columns a
// step. A lane's four sums are those of rows g and g + 8, for tokens 2t and 2t + 1.
#pragma once

#include <cstdint>

#include "kernels/cuda/packed_weight.h"
#include "kernels/cuda/warp.h"

namespace mekong::kernels::cuda {

// A row's steps are cut into slices, each summed on its own from zero. The slices of a group are added in
// order, and then the groups. It depends on the weight's shape alone.
struct SumOrder {
  // With at most so many slices, and groups.
  static SumOrder Cut(int steps, int slices, int groups) {
    const int slice_steps = max(2, RoundUp(DivideUp(steps, slices), 2)),
              used = max(1, DivideUp(steps, slice_steps));
    return {slice_steps, used, DivideUp(used, groups)};
  }
  static SumOrder Whole(int steps) { return Cut(steps, 1, 1); }

  MEKONG_HOST_DEVICE int Groups() const { return DivideUp(slices, group_slices); }

  int slice_steps = 2;  // even, so that a slice holds whole blocks of FP8
  int slices = 1;
  int group_slices = 1;
};

// Where results go: a matrix of bf16 or of floats.
struct Output {
  Output() = default;
  MEKONG_HOST_DEVICE explicit Output(Matrix<Bf16> out)
      : data(out.data), stride(out.stride), columns(out.columns) {}
  MEKONG_HOST_DEVICE explicit Output(Matrix<float> out)
      : data(out.data), stride(out.stride), columns(out.columns), floats(true) {}

  __device__ void Write(int row, int column, float value) const {
    if (column >= columns) return;
    const int64_t index = row * stride + column;
    if (floats) {
      static_cast<float*>(data)[index] = value;
    } else {
      static_cast<uint16_t*>(data)[index] = PackBf16(value, 0);
    }
  }

  void* data = nullptr;
  int64_t stride = 0;
  int columns = 0;
  bool floats = false;
};

__device__ inline float Swiglu(float gate, float value) { return Silu(gate) * value; }

// A lane's part of one step of a strip, as it is stored.
template <bool kFp8>
struct WeightStep {
  static constexpr int kPanels = kFp8 ? 1 : 2;

  uint4 chunks[kPanels][2];  // of rows g and g + 8
};

// A lane's part of one step of token g. A product does not mind which columns a lane has, if it has the same
// ones of both operands, so each takes whole 16-byte chunks.
template <bool kFp8>
struct InputStep {
  static constexpr int kChunkStride = kFp8 ? 1 : 4;
  __device__ static int Chunk(int i) { return Lane() % 4 * (kFp8 ? 2 : 1) + i * kChunkStride; }

  uint4 chunks[2];
};

// A WeightStep, ready to be multiplied.
template <bool kFp8>
class WeightOperand {
 public:
  __device__ WeightOperand(const WeightStep<kFp8>& step, float2 scales) : scales_(scales) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kFp8) {
          const uint32_t bytes = Word(step.chunks[0][half], i);
          a_[i][half] = Widen(__byte_perm(bytes, 0, 0x1404));
          a_[i][2 + half] = Widen(__byte_perm(bytes, 0, 0x3424));
        } else {
          a_[i][half] = Word(step.chunks[i / 2][half], i % 2 * 2);
          a_[i][2 + half] = Word(step.chunks[i / 2][half], i % 2 * 2 + 1);
        }
      }
    }
  }

  __device__ void Multiply(const InputStep<kFp8>& in, float (&sums)[4]) const {
    float unscaled[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Mma(kFp8 ? unscaled : sums, a_[i], Word(in.chunks[i / 2], i % 2 * 2),
          Word(in.chunks[i / 2], i % 2 * 2 + 1));
    }
    if constexpr (kFp8) AddScaled(unscaled, scales_, sums);
  }

  __device__ static void AddScaled(const float (&unscaled)[4], float2 scales, float (&sums)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(unscaled[i], i < 2 ? scales.x : scales.y, sums[i]);
  }

 private:
  __device__ static uint32_t Word(uint4 chunk, int i) {
    return i == 0 ? chunk.x : i == 1 ? chunk.y : i == 2 ? chunk.z : chunk.w;
  }

  // E4M3 in the high byte of each half, to bf16, exactly: the fields move, and 2^120 mends the bias.
  __device__ static uint32_t Widen(uint32_t pair) {
    return MultiplyBf16((pair & 0x80008000) | (pair & 0x7f007f00) >> 4, 0x7b807b80);
  }

  uint32_t a_[4][4];
  float2 scales_;  // of rows g and g + 8, in FP8
};

}  // namespace mekong::kernels::cuda
