#pragma once

#include "kernels/batch.h"
#include "kernels/cache_layout.h"
#include "kernels/types.h"

namespace mekong::kernels {

// The Gated DeltaNet mixer, from the projection's output to the output projection's input. For each value
// head and token, in fp32, with S its [key, value] matrix:
//
//   q, k, v = silu(causal convolution over 4 tokens)
//   k *= rsqrt(sum(k^2) + 1e-6);  q *= rsqrt(sum(q^2) + 1e-6) / sqrt(128)
//   S *= exp(-exp(a_log) * softplus(a + dt_bias))
//   S += k (sigmoid(b) * (v - S^T k))^T
//   o = S^T q;  out = o * rsqrt(mean(o^2) + epsilon) * norm * silu(z)
//
// Prefill takes up to 64 tokens at a time in matrix form, whose factors may be rounded to 16 bits. Decode
// runs the recurrence, and gives the same bits whether an update comes from a row or is redone from the ring.
//
// The pass leaves in the ring the inputs from commit_position - 3 on, and in a snapshot the 3 before it. In
// decode, what it reads from the ring and what it writes there are at most kRingTokens positions apart,
// unless commit_position = position + rows.
struct GatedDelta {
  Batch batch;
  Cache cache;
  int layer;              // among the GDN layers; its heads in the cache start at layer * heads
  HeadMap heads;          // value heads and their key heads; there may be none
  Matrix<const Bf16> in;  // a row is q and k of every key head, then v, z, b and a of every value head
  const float* conv;      // [kConvTaps, the q, k and v columns]; the last tap meets the current token
  const float* a_log;     // [heads]
  const float* dt_bias;   // [heads]
  const float* norm;      // [kGdnHeadSize]
  float epsilon;
  Matrix<Bf16> out;  // [rows, heads * kGdnHeadSize]
};

}  // namespace mekong::kernels
