// Attention for prompts: one kernel appends to the cache, and a second attends to it.
#include <cstdint>

#include "kernels/cuda/attention_pages.h"
#include "kernels/cuda/enqueue.h"
#include "kernels/cuda/segment_blocks.h"

namespace mekong::kernels::cuda {
namespace {

constexpr int kAppendThreads = 128;

template <int kSize>
__global__ void __launch_bounds__(kAppendThreads) AppendKv(const __grid_constant__ Attention op) {
  const HeadRotator<kSize> rotator(op, op.k_norm);
  WaitForPreviousKernel();
  const int row =
      min(static_cast<int>(blockIdx.x * kAppendThreads + threadIdx.x) / rotator.kLanes, op.batch.rows - 1);
  AppendRow(op, rotator, op.batch.segments[op.batch.segment_of_row[row]], row, blockIdx.y);
}

// The two products of a page on Hopper, where four warps share each read of the keys and values.
template <int kSize>
struct WarpgroupProducts {
  using Half = Panel<kPageTokens, kSize>;
  static constexpr int kGroupTiles = 4;

  __device__ static bool Needed(bool) { return true; }
  __device__ static void Publish() { PublishToWarpgroups(); }

  template <class Queries>
  __device__ __forceinline__ static void Score(const Queries& queries, const Half& keys,
                                               const WarpShare& share, SumTile (&scores)[kPageTiles]) {
    // The shuffle shows the compiler that the descriptors are the same in every lane.
    const int first_tile = Shuffle(share.query_tile / kGroupTiles * kGroupTiles, 0);
    BeginWarpgroupMmas(Sums<kPageTiles>(scores));
#pragma unroll
    for (int i = 0; i < kSize / kTileSize; ++i) {
      WarpgroupMma(Sums<kPageTiles>(scores), queries.Descriptor(first_tile, i), keys.Descriptor(0, i));
    }
    CommitWarpgroupMmas();
    WaitForWarpgroupMmas<0>(Sums<kPageTiles>(scores));
  }

  template <int kTiles>
  __device__ __forceinline__ static void Mix(LeftTile (&weights)[kPageTiles], const Half& values,
                                             const WarpShare&, SumTile (&out)[kTiles]) {
#pragma unroll
    for (LeftTile& tile : weights) Pin(tile.quarters);
    BeginWarpgroupMmas(Sums<kTiles>(out));
#pragma unroll
    for (int n = 0; n < kPageTiles; ++n) {
#pragma unroll
      for (int i = 0; i < kTiles; i += kGroupTiles) {
        WarpgroupMmaTransposed(Sums<kGroupTiles>(out + i), weights[n].quarters, values.Descriptor(n, i));
      }
    }
    CommitWarpgroupMmas();
    WaitForWarpgroupMmas<0>(Sums<kTiles>(out));
  }

  template <int kTiles>
  __device__ __forceinline__ static auto& Sums(SumTile* tiles) {
    return *reinterpret_cast<float (*)[2 * kTiles][4]>(tiles);
  }
};

template <int kSize, int kWarps>
struct PrefillShared {
  KvPage<kSize> page;
  Panel<kWarps * kTileSize, kSize> queries;
};

// A warp's outputs take the place of its queries, from where whole pieces are gated and written.
template <int kQueries, int kSize>
__device__ __forceinline__ void WriteOutputs(const Attention& op, RunningSoftmax<kSize>& softmax,
                                             Panel<kQueries, kSize>& staging, int first_row, int rows,
                                             int head) {
  const float upper = Normaliser(softmax.Sum(0)), lower = Normaliser(softmax.Sum(1));
#pragma unroll
  for (int i = 0; i < softmax.kTiles; ++i) {
    softmax.out[i].ScaleRows(upper, lower);
    auto rounded = softmax.out[i].template Rounded<LeftTile>();
    ForEachQuarter([&](int r, int c) {
      auto* piece = reinterpret_cast<Bf16*>(&staging.Piece(Warp() * kTileSize + TileRow(r), 2 * i + c));
      Store(piece + TileColumn(0), rounded.Pair(r, c));
    });
  }
  __syncwarp();

  constexpr int kLanes = kSize / kPiece, kAtOnce = kWarpSize / kLanes, kRounds = kTileSize / kAtOnce;
  const int piece = Lane() % kLanes, first = Warp() * kTileSize + Lane() / kLanes;
  const int column = head * kSize + piece * kPiece;
  uint4 gates[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const Bf16* row = op.qkv[first_row + min(first + i * kAtOnce, rows - 1)];
    gates[i] = op.gated ? Load<uint4>(row + op.heads.heads * kSize + column) : uint4{};
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int row = first + i * kAtOnce;
    float x[kPiece], gate[kPiece];
    UnpackPiece(x, staging.Piece(row, piece));
    UnpackPiece(gate, gates[i]);
#pragma unroll
    for (int j = 0; j < kPiece; ++j) x[j] *= op.gated ? Sigmoid(gate[j]) : 1;
    if (row < rows) Store(op.out[first_row + row] + column, PackPiece(x));
  }
}

// A block takes consecutive rows of one head. The rows with the most keys start first. Small heads leave
// registers for two blocks, so that the softmax of one overlaps the products of the other.
template <int kSize, int kWarps, class Products>
__global__ void __launch_bounds__(kWarps* kWarpSize, kSize == 64 ? 2 : 1)
    AttendPrefill(const __grid_constant__ Attention op, const __grid_constant__ SegmentBlocks blocks) {
  constexpr int kThreads = kWarps * kWarpSize;
  auto& shared = Shared<PrefillShared<kSize, kWarps>>();
  const HeadRotator<kSize> rotator(op, op.q_norm);
  WaitForPreviousKernel();
  const SegmentBlocks::Share own = blocks.Find(gridDim.y - 1 - blockIdx.y);
  if (own.count <= 0) return;
  const int head = blockIdx.x, first_row = own.segment.first_row + own.first;
  const int position = own.segment.position + own.first, end = op.KeysEnd(position + own.count - 1);
  const int pages = DivideUp(end, kPageTokens);

  PageWalk<kSize, kThreads, Products> walk(op, shared.page, own.segment.slot, op.heads.SharedHead(head), end);
  walk.Start(0);
  StageQueries<kThreads>(rotator, shared.queries,
                         [&](int i) { return QueryPlace{first_row + min(i, own.count - 1), head}; });

  const auto last_key = [&](int r) {
    const int row = Warp() * kTileSize + TileRow(r);
    return row < own.count ? op.KeysEnd(position + row) - 1 : -1;
  };
  const WarpShare share = {Warp(), 0, {last_key(0), last_key(1)}};
  RunningSoftmax<kSize> softmax;
  for (int page = 1; page <= pages; ++page) {
    walk.Step(shared.queries, share, softmax, page < pages ? page : walk.kNoPage);
  }
  WriteOutputs(op, softmax, shared.queries, first_row, own.count, head);
}

template <int kSize, int kWarps>
void EnqueueBlocks(const Attention& op, Stream& stream) {
  const SegmentBlocks blocks = {op.batch, kWarps * kTileSize};
  stream.Launch(
      stream.gpu().hopper ? AttendPrefill<kSize, kWarps, WarpgroupProducts<kSize>>
                          : AttendPrefill<kSize, kWarps, WarpProducts<kSize>>,
      {dim3(op.heads.heads, blocks.count()), kWarps * kWarpSize, sizeof(PrefillShared<kSize, kWarps>)}, op,
      blocks);
}

}  // namespace

void EnqueueAppend(const Attention& op, Stream& stream) {
  WithHeadSize(op, [&](auto size) {
    const int blocks = DivideUp(op.batch.rows * (size / kPiece), kAppendThreads);
    stream.Launch(AppendKv<size>, {dim3(blocks, op.heads.shared_heads), kAppendThreads}, op);
  });
}

void Enqueue(const Attention& op, Stream& stream) {
  if (op.heads.heads == 0) return;
  if (op.out.columns > 0 && op.batch.phase == Phase::kDecode) return EnqueueAttentionDecode(op, stream);
  if (op.all_keys == 0) EnqueueAppend(op, stream);
  if (op.out.columns == 0) return;
  WithHeadSize(op, [&](auto size) {
    // Eight warps halve the loads. Four suit smaller GPUs, and work that would leave multiprocessors idle.
    if constexpr (size == 256) {
      static_assert(sizeof(PrefillShared<size, 4>) <= kPortableSharedBytes);
      const int blocks = SegmentBlocks{op.batch, 8 * kTileSize}.count() * op.heads.heads;
      if (sizeof(PrefillShared<size, 8>) > stream.gpu().shared_bytes ||
          blocks < stream.gpu().multiprocessors) {
        return EnqueueBlocks<size, 4>(op, stream);
      }
    }
    EnqueueBlocks<size, 8>(op, stream);
  });
}

}  // namespace mekong::kernels::cuda
