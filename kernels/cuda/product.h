// What the two matrix-product kernels share, and so why a decode row has the same bits in both.
//
// Weights are the tensor cores' wide operand: a warp multiplies a strip of them by 8 tokens, 64 columns a
// step. A lane's four sums are those of rows g and g + 8, for tokens 2t and 2t + 1.
#pragma once

#include <cstdint>

#include "kernels/cuda/integer_codes.h"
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

  int slice_steps = 2;  // even, so that a slice holds whole blocks of scales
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
  // Only for the tiled kernels, in bf16: as AddBias, with GELU's tanh form or none.
  bool gelu = false;
  const float* bias = nullptr;
};

__device__ inline float Swiglu(float gate, float value) { return Silu(gate) * value; }

// Formats that the tiled kernels multiply in the same way.
enum class Family { kBf16, kFp8, kInteger };

MEKONG_HOST_DEVICE constexpr Family FamilyOf(Codes codes) {
  return codes == Codes::kBf16 ? Family::kBf16 : codes == Codes::kFp8 ? Family::kFp8 : Family::kInteger;
}

// What a finished slice's sums are multiplied by.
template <Family kFamily>
inline constexpr float kGain = kFamily == Family::kInteger ? kIntegerGain : 1;

// A lane's part of one step of token g. A product does not mind which columns a lane has, if it has the same
// ones of both operands, so each takes whole 16-byte chunks.
template <Family kFamily>
struct InputStep {
  static constexpr int kChunkStride = kFamily == Family::kBf16 ? 4 : 1;
  __device__ static int Chunk(int i) { return Lane() % 4 * (kChunkStride == 1 ? 2 : 1) + i * kChunkStride; }

  uint4 chunks[2];
};

__device__ inline void AddScaled(const float (&unscaled)[4], float2 scales, float (&sums)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = fmaf(unscaled[i], i < 2 ? scales.x : scales.y, sums[i]);
}

// A lane's part of one step of a strip, ready to be multiplied.
template <Family kFamily>
struct WeightOperand {
  __device__ void Multiply(const InputStep<kFamily>& in, float (&sums)[4]) const {
    float unscaled[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Mma(kFamily == Family::kFp8 ? unscaled : sums, a[i], Word(in.chunks[i / 2], i % 2 * 2),
          Word(in.chunks[i / 2], i % 2 * 2 + 1));
    }
    if constexpr (kFamily == Family::kFp8) AddScaled(unscaled, scales, sums);
  }

  uint32_t a[4][4];
  float2 scales;  // of rows g and g + 8, in FP8
};

// A lane's scales for the two steps of a block.
struct BlockScales {
  template <Codes kCodes>
  __device__ void Decode(const ScaleReader& reader, const ScaleWords& words) {
    if constexpr (kCodes == Codes::kFp8)
      fp8 = {__uint_as_float(words.first.x), __uint_as_float(words.first.y)};
    if constexpr (FamilyOf(kCodes) == Family::kInteger) reader.Decode<kCodes>(words, lines);
  }

  // Called for each step in turn, it puts that step's scales first. Only an even step reads `block`.
  template <Codes kCodes>
  __device__ void Follow(const ScaleReader& reader, const uint32_t* block, int step) {
    if (step % 2 == 0) return Decode<kCodes>(reader, reader.Read(block));
    lines[0][0] = lines[1][0];
    lines[0][1] = lines[1][1];
  }

  float2 fp8;
  Line lines[2][2];
};

// A lane's part of one step of a strip, as it is stored.
template <Codes kCodes>
struct WeightStep {
  static constexpr Family kFamily = FamilyOf(kCodes);
  static constexpr int kBytes = StepBytes(kCodes), kChunks = kBytes / kPlaneBytes;

  // Where a lane's words of the first plane, and of the first plane of bits, lie in a step.
  __device__ static int ChunkOffset(int lane) {
    return kFamily == Family::kInteger ? PieceOffset(lane) : 16 * lane;
  }
  __device__ static int BitsOffset(int lane) { return kPlaneBytes + 4 * lane; }

  template <auto kLoad>
  __device__ void Read(const std::byte* first_chunk, const std::byte* first_bits) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) chunks[i] = kLoad(first_chunk + i * kPlaneBytes);
#pragma unroll
    for (int i = 0; i < BitPlanes(kCodes); ++i) bits[i] = Load<uint32_t>(first_bits + i * kBitPlaneBytes);
  }
  __device__ void Read(const std::byte* step, int lane) {
    Read<Load<uint4>>(step + ChunkOffset(lane), step + BitsOffset(lane));
  }

  // Of the first or the second `step` of a block.
  __device__ WeightOperand<kFamily> Decode(const BlockScales& scales, int step) const {
    WeightOperand<kFamily> operand;
    operand.scales = kCodes == Codes::kFp8 ? scales.fp8 : float2{};
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      if constexpr (kFamily == Family::kInteger) {
        const uint32_t more = BitPlanes(kCodes) > 0 ? bits[BitPlaneOf(kCodes, q)] >> FirstBitOf(kCodes, q)
                                                    : Word(chunks[kChunks - 1], q);
        uint32_t pairs[4];
        DecodeQuarter<kCodes>(Word(chunks[0], q), more, scales.lines[step], pairs);
#pragma unroll
        for (int i = 0; i < 4; ++i) operand.a[i / 2 * 2 + q / 2][q % 2 * 2 + i % 2] = pairs[i];
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) operand.a[q][i] = FloatPair(i % 2, 2 * q + i / 2);
      }
    }
    return operand;
  }

  uint4 chunks[kChunks];  // of rows g and g + 8 in turn, unless one has both
  uint32_t bits[2];

 private:
  __device__ uint32_t FloatPair(int half, int i) const {
    if constexpr (kCodes == Codes::kBf16) return Word(chunks[i / 4 * 2 + half], i % 4);
    // E4M3 goes to the high byte of each half, and then to bf16, exactly: the fields move, and 2^120 mends
    // the bias.
    const uint32_t pair = __byte_perm(Word(chunks[half], i / 2), 0, i % 2 ? 0x3424 : 0x1404);
    return MultiplyBf16((pair & 0x80008000) | (pair & 0x7f007f00) >> 4, 0x7b807b80);
  }
};

}  // namespace mekong::kernels::cuda
