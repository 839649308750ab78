#pragma once

#include <cstdint>

#include "kernels/types.h"

namespace mekong::kernels {

// Adds the ranks' partial results to the residual stream, one by one in rank order and in fp32, then writes
// out = residual * rsqrt(mean(residual^2) + epsilon) * weight, rounded once.
struct AddNorm {
  Matrix<const Bf16> partial;  // rank 0's
  int ranks = 1;
  int64_t rank_stride = 0;  // elements from one rank's partial to the next
  Matrix<float> residual;
  bool restart = false;  // the residual starts from zero, whatever it holds
  const float* weight;   // [columns]; a zero-centred weight has its 1 added
  float epsilon;
  Matrix<Bf16> out;
};

}  // namespace mekong::kernels
