#pragma once

#include "kernels/batch.h"
#include "kernels/types.h"
#include "kernels/weight.h"

namespace mekong::kernels {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxExpertsPerToken = 16;

// This rank's part of a mixture of experts. Each row takes the `per_token` experts with the largest router
// logits (the lower index on a tie), weighted by their softmax. Those held here are added in that order, in
// fp32, and then the shared expert times the sigmoid of its gate. Logits that are NaN harm no other row.
// A GPU keeps each expert's output in bf16 until it is added, as transformers does, which halves its traffic.
struct Experts {
  Phase phase;
  Matrix<const Bf16> in;
  Matrix<const float> router;  // [rows, the model's experts + 1]; the last column is the shared expert's gate
  int per_token;
  bool renormalize;  // the chosen experts' weights sum to 1
  int first_expert;  // this rank holds up.shape.count experts from here on, possibly none
  Weight up;         // SwiGLU
  Weight down;
  Weight shared_up;  // SwiGLU: this rank's columns of the shared expert, possibly none. Its format may differ
  Weight shared_down;
  Matrix<Bf16> out;
};

}  // namespace mekong::kernels
