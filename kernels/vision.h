// What the vision tower needs besides Linear and Attention.
#pragma once

#include <cstdint>

#include "kernels/rotation.h"
#include "kernels/types.h"

namespace mekong::kernels {

inline constexpr int kPatchSide = 16;  // pixels
inline constexpr int kPatchFrames = 2;
inline constexpr int kColors = 3;
inline constexpr int kPatchValues = kColors * kPatchFrames * kPatchSide * kPatchSide;
inline constexpr int kMergeSide = 2;  // patches along one side of a token
inline constexpr int kMergedPatches = kMergeSide * kMergeSide;
inline constexpr double kVisionRopeTheta = 10000;
inline constexpr int kMaxLayerNormColumns = 4096;

// residual += update + update_bias, in fp32; then out = LayerNorm(residual), rounded once.
struct AddLayerNorm {
  Matrix<const Bf16> update;  // columns are a multiple of 64
  const float* update_bias;
  Matrix<float> residual;
  const float* weight;
  const float* bias;
  float epsilon;
  Matrix<Bf16> out;
};

enum class Gelu { kNone, kTanh, kErf };

// The tanh form of GELU is x * sigmoid(x * (kGeluLinear + kGeluCubic * x^2)).
inline constexpr float kGeluLinear = 1.5957691216f;
inline constexpr float kGeluCubic = 0.044715f * kGeluLinear;
inline constexpr float kSqrtHalf = 0.7071067812f;

// values = gelu(values + bias).
struct AddBias {
  Matrix<Bf16> values;  // columns are a multiple of 64
  const float* bias;
  Gelu gelu;
};

// Cuts patches out of an image, each in the order (colour, frame, y, x). A lone frame serves as both.
struct MakePatches {
  static constexpr int kLines = kPatchValues / kPatchSide;
  struct alignas(16) Line {
    Bf16 values[kPatchSide];
  };

  const uint8_t* pixels;  // [frames, height, width, kColors]
  int frames;
  int height;
  int width;
  float mean[kColors];  // of byte / 255
  float deviation[kColors];
  const RopePosition* places;  // [rows], in patches
  Matrix<Bf16> out;            // [rows, kPatchValues]

  int64_t items() const { return int64_t{out.rows} * kLines; }
  MEKONG_HOST_DEVICE void operator()(int64_t item) const {
    const int row = item / kLines, index = item % kLines;
    const int color = index / (kPatchFrames * kPatchSide), frame = index / kPatchSide % frames;
    const int y = places[row].axes[1] * kPatchSide + index % kPatchSide, x = places[row].axes[2] * kPatchSide;
    const uint8_t* from = pixels + ((int64_t{frame} * height + y) * width + x) * kColors + color;
    const float centre = 255 * mean[color], scale = 1 / (255 * deviation[color]);
    Line line;
    for (int i = 0; i < kPatchSide; ++i) line.values[i] = ToBf16((from[i * kColors] - centre) * scale);
    reinterpret_cast<Line*>(out[row])[index] = line;
  }
};

// Stretches a square table of embeddings over a grid of patches, corner to corner, and samples it bilinearly.
struct EmbedPlaces {
  struct alignas(16) Piece {
    static constexpr int kColumns = 4;
    float values[kColumns];
  };

  const float* table;  // [side, side, out.columns]
  int side;
  int grid_rows;  // both at least 2
  int grid_columns;
  const RopePosition* places;  // [rows]
  Matrix<float> out;

  int64_t items() const { return int64_t{out.rows} * (out.columns / Piece::kColumns); }
  MEKONG_HOST_DEVICE void operator()(int64_t item) const {
    const int pieces = out.columns / Piece::kColumns, row = item / pieces, piece = item % pieces;
    const float y = static_cast<float>(places[row].axes[1] * (side - 1)) / (grid_rows - 1);
    const float x = static_cast<float>(places[row].axes[2] * (side - 1)) / (grid_columns - 1);
    const int top = y < side - 1 ? y : side - 2, left = x < side - 1 ? x : side - 2;
    const Piece* corner = reinterpret_cast<const Piece*>(table) + (top * side + left) * pieces + piece;
    const Piece* below = corner + side * pieces;
    reinterpret_cast<Piece*>(out[row])[piece] =
        Blend(Blend(corner[0], corner[pieces], x - left), Blend(below[0], below[pieces], x - left), y - top);
  }

  MEKONG_HOST_DEVICE static Piece Blend(Piece from, Piece to, float share) {
    for (int i = 0; i < Piece::kColumns; ++i) from.values[i] += (to.values[i] - from.values[i]) * share;
    return from;
  }
};

}  // namespace mekong::kernels
