// Attention for prompts: one kernel appends to the cache, and a second attends to it.
#include <cstdint>

#include "kernels/cuda/attention_warpgroups.h"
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

// For the towers' heads of 72.
constexpr int kShortSize = 96;
template <int kSize, int kWarps>
using ShortWalk = WarpgroupWalk<kSize, kWarps, kShortSize>;

// What WarpgroupWalk does, for other GPUs.
template <int kSize, int kWarps>
class WarpWalk {
 public:
  struct Memory {
    KvPage<kSize> page;
    Panel<kWarps * kTileSize, kSize> queries;
  };

  __device__ WarpWalk(const Attention& op, Memory& shared, int slot, int kv_head, int end)
      : walk_(op, shared.page, slot, kv_head, end), shared_(shared), pages_(DivideUp(end, kPageTokens)) {
    walk_.Start(0);
  }

  __device__ __forceinline__ void Attend(const WarpShare& share, RunningSoftmax<kSize>& softmax) {
    for (int page = 1; page <= pages_; ++page) {
      walk_.Step(shared_.queries, share, softmax, page < pages_ ? page : walk_.kNoPage);
    }
  }

 private:
  PageWalk<kSize, kWarps * kWarpSize> walk_;
  Memory& shared_;
  int pages_;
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
  const int columns = HeadColumns<kSize>(op), column = head * columns + piece * kPiece;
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
    if (row < rows && piece * kPiece < columns) Store(op.out[first_row + row] + column, PackPiece(x));
  }
}

// A block takes consecutive rows of one head. The rows with the most keys start first. Small heads leave
// registers for two blocks.
template <int kSize, int kWarps, class Walk>
__global__ void __launch_bounds__(kWarps* kWarpSize, kSize == 64 ? 2 : 1)
    AttendPrefill(const __grid_constant__ Attention op, const __grid_constant__ SegmentBlocks blocks) {
  constexpr int kThreads = kWarps * kWarpSize;
  auto& shared = Shared<typename Walk::Memory>();
  const HeadRotator<kSize> rotator(op, op.q_norm);
  WaitForPreviousKernel();
  const SegmentBlocks::Share own = blocks.Find(gridDim.y - 1 - blockIdx.y);
  if (own.count <= 0) return;
  const int head = blockIdx.x, first_row = own.segment.first_row + own.first;
  const int position = own.segment.position + own.first, end = op.KeysEnd(position + own.count - 1);

  Walk walk(op, shared, own.segment.slot, op.heads.SharedHead(head), end);
  StageQueries<kThreads>(rotator, shared.queries,
                         [&](int i) { return QueryPlace{first_row + min(i, own.count - 1), head}; });

  const auto last_key = [&](int r) {
    const int row = Warp() * kTileSize + TileRow(r);
    return row < own.count ? op.KeysEnd(position + row) - 1 : -1;
  };
  const WarpShare share = {Warp(), 0, {last_key(0), last_key(1)}};
  RunningSoftmax<kSize> softmax;
  walk.Attend(share, softmax);
  WriteOutputs(op, softmax, shared.queries, first_row, own.count, head);
}

template <int kSize, int kWarps, template <int, int> class Walk>
bool TryBlocks(const Attention& op, Stream& stream) {
  constexpr size_t kBytes = sizeof(typename Walk<kSize, kWarps>::Memory);
  if (kBytes > stream.gpu().shared_bytes) return false;
  const SegmentBlocks blocks = {op.batch, kWarps * kTileSize};
  stream.Launch(AttendPrefill<kSize, kWarps, Walk<kSize, kWarps>>,
                {dim3(op.heads.heads, blocks.count()), kWarps * kWarpSize, kBytes}, op, blocks);
  return true;
}

// Eight warps halve the loads. Four suit smaller GPUs, and work that would leave multiprocessors idle.
template <int kSize, template <int, int> class Walk>
void EnqueueBlocks(const Attention& op, Stream& stream) {
  if constexpr (kSize == 256) {
    static_assert(sizeof(typename WarpWalk<kSize, 4>::Memory) <= kPortableSharedBytes);
    const bool few =
        SegmentBlocks{op.batch, 8 * kTileSize}.count() * op.heads.heads < stream.gpu().multiprocessors;
    if (few || !TryBlocks<kSize, 8, Walk>(op, stream)) TryBlocks<kSize, 4, Walk>(op, stream);
  } else {
    TryBlocks<kSize, 8, Walk>(op, stream);
  }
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
  if (stream.gpu().hopper && op.short_size == kShortSize) return EnqueueBlocks<128, ShortWalk>(op, stream);
  WithHeadSize(op, [&](auto size) {
    stream.gpu().hopper ? EnqueueBlocks<size, WarpgroupWalk>(op, stream)
                        : EnqueueBlocks<size, WarpWalk>(op, stream);
  });
}

}  // namespace mekong::kernels::cuda
