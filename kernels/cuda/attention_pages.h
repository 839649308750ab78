// The loop of flash attention, for prefill and decode alike: a block walks over pages of one KV head, and
// each warp takes 16 queries through them. A page that a query cannot see leaves its bits as they were.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention_heads.h"
#include "kernels/cuda/tiles.h"

namespace mekong::kernels::cuda {

// The highest score before any key. It is finite, so that no difference of two is NaN.
inline constexpr float kNoScore = -1e30f;

inline constexpr int kPageTiles = kPageTokens / kTileSize;

// A softmax under way, for a lane's two queries and kColumns of their outputs. Scores are to base 2.
template <int kColumns>
struct RunningSoftmax {
  static constexpr int kTiles = kColumns / kTileSize;

  float highest[2] = {kNoScore, kNoScore};
  float lane_sum[2] = {};  // four lanes share a query
  SumTile out[kTiles];

  __device__ float Sum(int query) const { return WarpSum<4>(lane_sum[query]); }
};

// Which of the block's queries a warp takes, and which columns of their outputs.
struct WarpShare {
  int query_tile;
  int first_column_tile;
  int last_key[2];  // for the lane's two queries; negative where there is no query
};

// Which of a page's tokens exist. The others are never read, as they may hold NaN.
struct TokenRange {
  __device__ TokenRange(const Attention& op, int page, int end)
      : low(op.first_key - page * kPageTokens), high(end - page * kPageTokens) {}

  __device__ bool whole() const { return low <= 0 && high >= kPageTokens; }

  // By the whole block. The other tokens become zeros.
  template <int kThreads, class Half>
  __device__ __forceinline__ void StartCopy(Half& to, const Half& from) const {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < Half::kPieces; i += kThreads) {
      const int token = Half::RowOf(i);
      CopyAsync(&to.pieces[i], &from.pieces[i], token >= low && token < high);
    }
  }

  int low, high;
};

// Replaces the scores of hidden keys, whatever they are.
__device__ __forceinline__ void Mask(const Attention& op, SumTile (&scores)[kPageTiles],
                                     const WarpShare& share, int page) {
  const int first_key = page * kPageTokens;
  const int whole_page_until = min(share.last_key[0], share.last_key[1]) - kPageTokens + 1;
  if (first_key >= op.first_key && first_key <= whole_page_until) return;
#pragma unroll
  for (int n = 0; n < kPageTiles; ++n) {
    scores[n].ForEach([&](float& score, int r, int c, int neighbour) {
      const int key = first_key + n * kTileSize + TileColumn(c) + neighbour;
      if (key < op.first_key || key > share.last_key[r]) score = -INFINITY;
    });
  }
}

// Takes a page's scores into the softmax, whose outputs then lack only `weights` times the page's values.
template <int kSize, int kColumns>
__device__ __forceinline__ void Weigh(SumTile (&scores)[kPageTiles], RunningSoftmax<kColumns>& softmax,
                                      LeftTile (&weights)[kPageTiles]) {
  constexpr float kScale = kLog2E * (kSize == 64 ? 0.125f : kSize == 128 ? 0.08838834764831845f : 0.0625f);
  float best[2] = {-INFINITY, -INFINITY}, keep[2];
#pragma unroll
  for (SumTile& tile : scores)
    tile.ForEach([&](float score, int r, int, int) { best[r] = fmaxf(best[r], score); });
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float highest = fmaxf(softmax.highest[r], WarpMax<4>(best[r]) * kScale);
    keep[r] = FastExp2(softmax.highest[r] - highest);
    softmax.highest[r] = highest;
    softmax.lane_sum[r] *= keep[r];
  }
  // Far into a context, the highest score seldom changes.
  if (Ballot(keep[0] != 1 || keep[1] != 1) != 0) {
#pragma unroll
    for (SumTile& tile : softmax.out) tile.ScaleRows(keep[0], keep[1]);
  }
#pragma unroll
  for (int n = 0; n < kPageTiles; ++n) {
    scores[n].ForEach([&](float& score, int r, int, int) {
      score = FastExp2(fmaf(score, kScale, -softmax.highest[r]));
      softmax.lane_sum[r] += score;
    });
    weights[n] = scores[n].template Rounded<LeftTile>();
  }
}

// With mma.sync. While the keys of a page are multiplied its values arrive, and while those are, the next
// page's keys.
template <int kSize, int kThreads>
class PageWalk {
 public:
  static constexpr int kNoPage = -1;

  // The keys end before position `end`.
  __device__ PageWalk(const Attention& op, KvPage<kSize>& shared, int slot, int kv_head, int end)
      : op_(op), shared_(shared), table_(op.cache.kv_pages[slot]), kv_head_(kv_head), end_(end) {}

  // Pages are counted within the sequence.
  __device__ __forceinline__ void Start(int page) {
    page_ = page;
    place_ = table_[page];
    StartLoad(shared_.keys, Stored().keys);
    StartLoad(shared_.values, Stored().values);
  }

  // By the whole block: attends to the current page and moves on. It begins with a barrier.
  template <int kQueries, int kColumns>
  __device__ __forceinline__ void Step(const Panel<kQueries, kSize>& queries, const WarpShare& share,
                                       RunningSoftmax<kColumns>& softmax, int next_page) {
    const int next_place = table_[next_page == kNoPage ? page_ : next_page];
    const bool seen = Ballot(max(share.last_key[0], share.last_key[1]) >= page_ * kPageTokens) != 0;
    AwaitLoads();
    if (!first_step_) StartLoad(shared_.values, Stored().values);
    first_step_ = false;

    LeftTile weights[kPageTiles];
    if (seen) {
      SumTile scores[kPageTiles];
      Score(queries, share, scores);
      Mask(op_, scores, share, page_);
      Weigh<kSize>(scores, softmax, weights);
    }

    AwaitLoads();
    page_ = next_page;
    place_ = next_place;
    if (next_page != kNoPage) StartLoad(shared_.keys, Stored().keys);
    if (seen) Mix(weights, share, softmax.out);
  }

 private:
  using Half = Panel<kPageTokens, kSize>;

  __device__ const KvPage<kSize>& Stored() const { return KvPage<kSize>::In(op_, place_, kv_head_); }

  __device__ __forceinline__ void StartLoad(Half& to, const Half& from) const {
    if (const TokenRange tokens(op_, page_, end_); tokens.whole()) {
      StartCopy<kThreads>(to, from, threadIdx.x);
    } else {
      tokens.StartCopy<kThreads>(to, from);
    }
    CommitCopies();
  }

  // Also frees the half of the page that was last multiplied.
  __device__ static void AwaitLoads() {
    WaitForCopies<0>();
    __syncthreads();
  }

  template <class Queries>
  __device__ __forceinline__ void Score(const Queries& queries, const WarpShare& share,
                                        SumTile (&scores)[kPageTiles]) const {
#pragma unroll
    for (int i = 0; i < kSize / kTileSize; ++i) {
      const auto q = queries.template Tile<LeftTile>(share.query_tile, i);
#pragma unroll
      for (int n = 0; n < kPageTiles; ++n)
        scores[n].AddProduct(q, shared_.keys.template Tile<RightTile>(n, i));
    }
  }

  template <int kTiles>
  __device__ __forceinline__ void Mix(const LeftTile (&weights)[kPageTiles], const WarpShare& share,
                                      SumTile (&out)[kTiles]) const {
#pragma unroll
    for (int n = 0; n < kPageTiles; ++n) {
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        out[i].AddProduct(weights[n],
                          shared_.values.template TransposedTile<RightTile>(n, share.first_column_tile + i));
      }
    }
  }

  const Attention& op_;
  KvPage<kSize>& shared_;
  const int32_t* table_;
  int kv_head_, end_;
  int page_ = 0, place_ = 0;  // in the sequence, and in the pool
  bool first_step_ = true;
};

// Zero for a query that saw no key.
__device__ inline float Normaliser(float sum) { return sum == 0 ? 0 : FastReciprocal(sum); }

}  // namespace mekong::kernels::cuda
