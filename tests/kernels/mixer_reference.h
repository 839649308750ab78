// Attention and Gated DeltaNet over one whole sequence, token by token in double precision.
#pragma once

#include <vector>

#include "kernels/cache_layout.h"
#include "kernels/types.h"
#include "tests/kernels/mixer_test.h"

namespace mekong::kernels {

struct AttentionLayer {
  HeadMap heads;
  int head_size = 64;
  bool gated = true;
  int rotated_pairs = 16;
  int first_key = 0;
  std::vector<float> q_norm, k_norm;  // or both empty
  float epsilon = 0.01;
  bool causal = true;

  int columns() const { return ((gated ? 2 : 1) * heads.heads + 2 * heads.shared_heads) * head_size; }
  // Cosines and then sines.
  std::vector<float> Rotation(int position) const;
};

// The outputs from `first_row` on.
Rows ReferenceAttention(const AttentionLayer& layer, const Rows& sequence, int first_row = 0);

struct GdnLayer {
  HeadMap heads;
  std::vector<float> conv, a_log, dt_bias, norm;
  float epsilon = 1e-6;

  // Where each part of an input row starts.
  int q(int key_head) const { return key_head * kGdnHeadSize; }
  int k(int key_head) const { return q(heads.shared_heads + key_head); }
  int v(int head) const { return k(heads.shared_heads + head); }
  int z(int head) const { return v(heads.heads + head); }
  int b(int head) const { return z(heads.heads) + head; }
  int a(int head) const { return b(heads.heads + head); }
  int columns() const { return a(heads.heads); }
  int channels() const { return z(0); }
};

// Errors that circulate in descriptions of the layer. The tests must be able to tell each from the truth.
enum class GdnMistake {
  kNone,
  kRecallBeforeDecay,
  kNoBeta,
  kKeysBeforeQueries,
  kNormOverAllHeads,
  kEpsilonOnLength,
  kTiledKeyHeads,
};

Rows ReferenceGatedDelta(const GdnLayer& layer, const Rows& sequence, GdnMistake mistake = GdnMistake::kNone);

}  // namespace mekong::kernels
