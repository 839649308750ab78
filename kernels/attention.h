#pragma once

#include "kernels/batch.h"
#include "kernels/cache_layout.h"
#include "kernels/types.h"

namespace mekong::kernels {

// Causal attention over paged KV, from the projection's output to the output projection's input: norm and
// rotate each query and key head, append keys and values to the cache, attend with scale head_size^-0.5,
// and multiply by sigmoid(gate). A row reads its own pass's keys as the cache rounds them.
struct Attention {
  Batch batch;
  Cache cache;
  int layer;               // among those that have KV; its heads in the cache start at layer * shared_heads
  HeadMap heads;           // the head size is the cache's
  Matrix<const Bf16> qkv;  // a row is every query head, every gate if gated, every key head, every value head
  bool gated;
  const float* q_norm;  // [head_size] as in AddNorm, or both null
  const float* k_norm;
  float epsilon;
  // A row is n cosines and then n sines, n a multiple of 16. Dimension i < n pairs with i + n; those from 2n
  // up are not rotated.
  Matrix<const float> rotation;
  // Keys before this position are hidden: 0, or 1 for the MTP layer. A row that sees no key gives zeros.
  int first_key = 0;
  // If set, in prefill: nothing is appended, `qkv` needs only the queries, and every row sees so many keys.
  int all_keys = 0;
  // If set, in prefill with neither norms nor gates: the heads of `qkv` and `out` have only so many of their
  // 128 columns, a multiple of 32, as if the rest were zeros.
  int short_size = 0;
  Matrix<Bf16> out;  // [rows, heads * head_size]. Without data, the op only appends to the cache

  MEKONG_HOST_DEVICE int HeadColumns() const { return short_size > 0 ? short_size : cache.layout.head_size; }
  // One past the last key that the row at `position` sees.
  MEKONG_HOST_DEVICE int KeysEnd(int position) const { return all_keys > 0 ? all_keys : position + 1; }
};

}  // namespace mekong::kernels
