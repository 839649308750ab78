// AddBias, for its own kernel and for the end of a product's.
#pragma once

#include <cmath>

#include "kernels/cuda/tiles.h"
#include "kernels/vision.h"

namespace mekong::kernels::cuda {

// gelu(piece + bias), for 8 columns.
template <Gelu kGelu>
__device__ __forceinline__ uint4 Biased(uint4 piece, const float* bias) {
  float values[kPiece], added[kPiece];
  UnpackPiece(values, piece);
  LoadFloats(added, bias);
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    float& x = values[i] += added[i];
    if (kGelu == Gelu::kTanh) x *= Sigmoid(x * fmaf(x * x, kGeluCubic, kGeluLinear));
    if (kGelu == Gelu::kErf) x *= fmaf(0.5f, erff(x * kSqrtHalf), 0.5f);
  }
  return PackPiece(values);
}

}  // namespace mekong::kernels::cuda
