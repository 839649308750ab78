// Attention for generated tokens, split over the keys.
//
// Page p of every sequence belongs to strand p % 64, and eight consecutive strands make a bundle. A query's
// result is defined as its strands' softmaxes merged in order into bundles, and those in order into one. With
// few rows a block takes a strand, and with many a bundle; the merges, and so the bits, are the same. Neither
// the grid nor the scratch memory depends on how long a context is.
#include <algorithm>
#include <cstdint>

#include "kernels/cuda/attention_pages.h"
#include "kernels/cuda/segment_blocks.h"

namespace mekong::kernels::cuda {
namespace {

constexpr int kBundles = 8, kBundleStrands = 8, kStrands = kBundles * kBundleStrands;
constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kMergeColumns = 64, kMergeLanes = kMergeColumns / 4;

// What the blocks of the first kernel leave, [rows, heads, splits]. A split past a row's last page is unset.
struct Partials {
  int splits;      // kStrands or kBundles
  float2* scores;  // the highest, and the sum of weights
  float* outputs;  // [..., head size], not yet divided by that sum

  __device__ int StrandsEach() const { return splits == kStrands ? 1 : kBundleStrands; }
  __device__ int64_t Index(const Attention& op, int row, int head, int split) const {
    return (int64_t{row} * op.heads.heads + head) * splits + split;
  }
};

// Merges a later softmax into an earlier one. If either is empty, the result is exactly the other.
class Merge {
 public:
  __device__ Merge(float& highest, float later_highest) {
    const float merged = fmaxf(highest, later_highest);
    keep_ = FastExp2(highest - merged);
    add_ = FastExp2(later_highest - merged);
    highest = merged;
  }
  __device__ float operator()(float earlier, float later) const { return fmaf(later, add_, earlier * keep_); }

 private:
  float keep_, add_;
};

// A warp's share of the strands that its block has finished.
template <int kColumns>
struct MergedStrands {
  float highest[2] = {kNoScore, kNoScore};
  float sum[2] = {};
  SumTile out[kColumns / kTileSize];

  __device__ __forceinline__ void Add(const RunningSoftmax<kColumns>& strand) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Merge merge(highest[r], strand.highest[r]);
      sum[r] = merge(sum[r], strand.Sum(r));
#pragma unroll
      for (int i = 0; i < 2 * strand.kTiles; ++i) {
        const float2 earlier = out[i / 2].Pair(r, i % 2), later = strand.out[i / 2].Pair(r, i % 2);
        out[i / 2].SetPair(r, i % 2, {merge(earlier.x, later.x), merge(earlier.y, later.y)});
      }
    }
  }
};

template <int kSize, int kQueryTiles>
struct DecodeShared {
  KvPage<kSize> page;
  Panel<kQueryTiles * kTileSize, kSize> queries;
};

// The grid is [blocks of queries, KV heads, splits]. A block's queries are the heads of one KV head, for one
// row after another. Its warps share out the tiles of queries, and then the columns of the output.
//
// Where a segment has one block of queries, a block that will read its new keys first appends them; two such
// blocks write the same bytes. If `early`, the previous kernel writes no older page, so one loads meanwhile.
template <int kSize, int kQueryTiles>
__global__ void __launch_bounds__(kThreads, kQueryTiles == 1 ? 3 : 2)
    AttendDecode(const __grid_constant__ Attention op, const __grid_constant__ SegmentBlocks blocks,
                 const Partials partials, bool early) {
  constexpr int kColumns = kSize * kQueryTiles / kWarps;
  auto& shared = Shared<DecodeShared<kSize, kQueryTiles>>();
  const HeadRotator<kSize> query_rotator(op, op.q_norm), key_rotator(op, op.k_norm);
  if (!early) WaitForPreviousKernel();
  const SegmentBlocks::Share own = blocks.Find(blockIdx.x);
  const Segment& segment = own.segment;
  const int kv_head = blockIdx.y, end = segment.position + DivideUp(own.first + own.count, blocks.per_row);
  const int last_page = (end - 1) / kPageTokens, first_strand = blockIdx.z * partials.StrandsEach();
  const int end_strand = min(first_strand + partials.StrandsEach(), last_page + 1);
  const bool idle = own.count <= 0 || first_strand > last_page;

  // The first page, and the pass's own keys and values.
  PageWalk<kSize, kThreads> walk(op, shared.page, segment.slot, kv_head, end);
  const bool old_page = first_strand < segment.position / kPageTokens;
  if (!idle && old_page) walk.Start(first_strand);
  if (early) WaitForPreviousKernel();
  if (idle) return;
  const auto reads = [&](int position) {
    const int strand = position / kPageTokens % kStrands;
    return strand >= first_strand && strand < end_strand;
  };
  if (blocks.OneEach() && (reads(segment.position) || reads(end - 1))) {
#pragma unroll 1
    for (int first = 0; first < segment.rows; first += kThreads / key_rotator.kLanes) {
      const int row = min(first + static_cast<int>(threadIdx.x) / key_rotator.kLanes, segment.rows - 1);
      AppendRow(op, key_rotator, segment, segment.first_row + row, kv_head);
    }
    __syncthreads();
  }
  if (!old_page) walk.Start(first_strand);

  // The queries. A rank that holds part of a group has fewer heads here than a row has places.
  const int first_head = FirstHeadOf(op.heads, kv_head), end_head = FirstHeadOf(op.heads, kv_head + 1);
  const auto place = [&](int i) {
    const int query = own.first + min(i, own.count - 1);
    return QueryPlace{segment.first_row + query / blocks.per_row, first_head + query % blocks.per_row};
  };
  StageQueries<kThreads>(query_rotator, shared.queries,
                         [&](int i) { return QueryPlace{place(i).row, min(place(i).head, end_head - 1)}; });
  WarpShare share = {Warp() % kQueryTiles, Warp() / kQueryTiles * (kColumns / kTileSize)};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int i = share.query_tile * kTileSize + TileRow(r);
    const bool exists = i < own.count && place(i).head < end_head;
    share.last_key[r] = exists ? segment.position + place(i).row - segment.first_row : -1;
  }

  // The strands.
  MergedStrands<kColumns> merged;
  for (int strand = first_strand; strand < end_strand; ++strand) {
    RunningSoftmax<kColumns> softmax;
    const int next_strand = strand + 1 < end_strand ? strand + 1 : walk.kNoPage;
    for (int page = strand; page <= last_page; page += kStrands) {
      walk.Step(shared.queries, share, softmax, page + kStrands <= last_page ? page + kStrands : next_strand);
    }
    merged.Add(softmax);
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (share.last_key[r] < 0) continue;
    const QueryPlace query = place(share.query_tile * kTileSize + TileRow(r));
    const int64_t index = partials.Index(op, query.row, query.head, blockIdx.z);
    const int column = share.first_column_tile * kTileSize + TileColumn(0);
    if (column == 0) partials.scores[index] = {merged.highest[r], merged.sum[r]};
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      Store(partials.outputs + index * kSize + column + 8 * i, merged.out[i / 2].Pair(r, i % 2));
    }
  }
}

// Four columns of one query's softmax.
struct Partial {
  float4 out = {};
  float2 scores = {kNoScore, 0};

  __device__ void Add(const Partial& later) {
    const Merge merge(scores.x, later.scores.x);
    scores.y = merge(scores.y, later.scores.y);
    out = {merge(out.x, later.out.x), merge(out.y, later.out.y), merge(out.z, later.out.z),
           merge(out.w, later.out.w)};
  }
};

using Bundles = Partial[kBundles][kMergeLanes];

// The grid is [rows, heads, runs of columns], and half a warp takes each bundle.
__global__ void __launch_bounds__(kBundles* kMergeLanes)
    MergeSplits(const __grid_constant__ Attention op, const Partials partials) {
  auto& bundles = Shared<Bundles>();
  const int row = blockIdx.x, head = blockIdx.y, size = op.cache.layout.head_size;
  const int bundle = threadIdx.x / kMergeLanes, lane = threadIdx.x % kMergeLanes;
  const int column = blockIdx.z * kMergeColumns + lane * 4;
  // The kernel before this one writes none of these.
  const Segment segment = op.batch.segments[op.batch.segment_of_row[row]];
  const int last_page = (segment.position + row - segment.first_row) / kPageTokens;
  uint2 gates = {};
  if (op.gated && bundle == 0) {
    gates = __ldcg(reinterpret_cast<const uint2*>(op.qkv[row] + (op.heads.heads + head) * size + column));
  }
  WaitForPreviousKernel();

  const int bundle_splits = partials.splits / kBundles;
  Partial parts[kBundleStrands], total;
#pragma unroll
  for (int i = 0; i < kBundleStrands; ++i) {
    if (i >= bundle_splits || bundle * kBundleStrands + i > last_page) continue;
    const int64_t index = partials.Index(op, row, head, bundle * bundle_splits + i);
    parts[i] = {Load<float4>(partials.outputs + index * size + column), partials.scores[index]};
  }
#pragma unroll
  for (const Partial& part : parts) total.Add(part);
  bundles[bundle][lane] = total;
  __syncthreads();
  if (bundle > 0) return;

#pragma unroll
  for (int i = 1; i < kBundles; ++i) total.Add(bundles[i][lane]);
  const float scale = Normaliser(total.scores.y);
  const auto finish = [&](float low, float high, uint32_t pair) {
    const float2 gate = UnpackBf16(pair);
    return PackBf16(low * scale * (op.gated ? Sigmoid(gate.x) : 1),
                    high * scale * (op.gated ? Sigmoid(gate.y) : 1));
  };
  Store(op.out[row] + head * size + column,
        uint2{finish(total.out.x, total.out.y, gates.x), finish(total.out.z, total.out.w, gates.y)});
}

template <int kSize, int kQueryTiles>
void EnqueueSplits(const Attention& op, int per_row, Stream& stream) {
  // Beyond these, bundles fill the GPU.
  constexpr int kFewRows = 64, kFewBlocks = 24;
  const SegmentBlocks blocks = {op.batch, kQueryTiles * kTileSize, per_row};
  const int rows = op.batch.rows, heads = op.heads.heads;
  const bool few = rows <= kFewRows && blocks.count() * op.heads.shared_heads <= kFewBlocks;
  const int64_t most = int64_t{heads} * std::max(std::min(rows, kFewRows) * kStrands, rows * kBundles);
  const Partials partials = {few ? kStrands : kBundles, stream.Scratch<float2>(most),
                             stream.Scratch<float>(most * kSize)};

  if (!blocks.OneEach()) EnqueueAppend(op, stream);
  using Memory = DecodeShared<kSize, kQueryTiles>;
  static_assert(sizeof(Memory) <= kPortableSharedBytes);
  stream.Launch(AttendDecode<kSize, kQueryTiles>,
                {dim3(blocks.count(), op.heads.shared_heads, partials.splits), kThreads, sizeof(Memory)}, op,
                blocks, partials, !blocks.OneEach() || stream.FollowsProjection());
  stream.Launch(MergeSplits,
                {dim3(rows, heads, kSize / kMergeColumns), kBundles * kMergeLanes, sizeof(Bundles)}, op,
                partials);
}

}  // namespace

void EnqueueAttentionDecode(const Attention& op, Stream& stream) {
  const int per_row = std::min(op.heads.group, op.heads.heads);
  WithHeadSize(op, [&](auto size) {
    if (op.batch.longest * per_row <= kTileSize) return EnqueueSplits<size, 1>(op, per_row, stream);
    EnqueueSplits<size, 2>(op, per_row, stream);
  });
}

}  // namespace mekong::kernels::cuda
