// Where KV and recurrent state lie in the pool of pages. The planner sizes pages from this file alone.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/types.h"

namespace mekong::kernels {

inline constexpr int kPageTokens = 64;  // also the GDN chunk
inline constexpr int kGdnHeadSize = 128;
inline constexpr int kConvTaps = 4;
inline constexpr int kMaxDrafts = 5;

// One token's projected inputs to one value head, before the convolution.
struct alignas(16) GdnInput {
  Bf16 q[kGdnHeadSize], k[kGdnHeadSize], v[kGdnHeadSize];
  Bf16 b, a;
};

// Each value head keeps its newest inputs, position p at index p % kRingTokens. They are the convolution's
// window, and they let a pass redo the updates that the stored matrix lacks.
inline constexpr int kRingTokens = 16;

// A state is made of blocks that never straddle a page: first one for each value head's fp32 matrix, then
// the rings, then one for the last hidden row, which the MTP head reads.
inline constexpr int64_t kStateBlockBytes = sizeof(float) * kGdnHeadSize * kGdnHeadSize;
inline constexpr int kRingsPerBlock = kStateBlockBytes / (kRingTokens * sizeof(GdnInput));

// One rank's layout. "Heads" are counted over all its layers: layer * heads a layer + head.
struct CacheLayout {
  int kv_heads = 0;
  int head_size = 0;
  int value_heads = 0;
  bool hidden_row = false;

  // A page holds, for each KV head, 64 keys and 64 values in an order that is the backend's own.
  MEKONG_HOST_DEVICE constexpr int64_t KvHeadBytes() const {
    return sizeof(Bf16) * 2 * kPageTokens * head_size;
  }
  MEKONG_HOST_DEVICE constexpr int StateBlocks() const {
    return value_heads + DivideUp(value_heads, kRingsPerBlock) + hidden_row;
  }
  MEKONG_HOST_DEVICE constexpr int64_t PageBytes() const {
    const int64_t bytes = kv_heads * KvHeadBytes();
    return StateBlocks() > 0 ? RoundUp(bytes, kStateBlockBytes) : bytes;
  }
  MEKONG_HOST_DEVICE constexpr int BlocksPerPage() const { return PageBytes() / kStateBlockBytes; }
  constexpr int StatePages() const {
    return StateBlocks() > 0 ? DivideUp(StateBlocks(), BlocksPerPage()) : 0;
  }
};

// The pool on the device. A page holds its last tenant's bytes, NaN included, until they are overwritten.
struct Cache {
  CacheLayout layout;
  std::byte* pool = nullptr;
  Matrix<const int32_t> kv_pages;     // [slot, position / kPageTokens]
  Matrix<const int32_t> state_pages;  // [slot, pages of a state]

  MEKONG_HOST_DEVICE Bf16* Kv(int page, int head) const {
    return reinterpret_cast<Bf16*>(pool + page * layout.PageBytes() + head * layout.KvHeadBytes());
  }
  // `pages` is a row of state_pages, or a snapshot's. The matrix's order is the backend's own.
  MEKONG_HOST_DEVICE float* GdnMatrix(const int32_t* pages, int head) const {
    return reinterpret_cast<float*>(StateBlock(pages, head));
  }
  MEKONG_HOST_DEVICE GdnInput* GdnRing(const int32_t* pages, int head) const {
    return reinterpret_cast<GdnInput*>(StateBlock(pages, layout.value_heads + head / kRingsPerBlock)) +
           head % kRingsPerBlock * kRingTokens;
  }
  MEKONG_HOST_DEVICE Bf16* HiddenRow(const int32_t* pages) const {
    return reinterpret_cast<Bf16*>(StateBlock(pages, layout.StateBlocks() - 1));
  }
  MEKONG_HOST_DEVICE std::byte* StateBlock(const int32_t* pages, int block) const {
    const int per_page = layout.BlocksPerPage();
    return pool + pages[block / per_page] * layout.PageBytes() + block % per_page * kStateBlockBytes;
  }
};

}  // namespace mekong::kernels
