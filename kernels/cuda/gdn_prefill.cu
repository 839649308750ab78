// The serial part of Gated DeltaNet's prefill, and the norm after it.
//
// The columns of the state are independent, so the scan cuts them into slices of 16 values. One warp carries
// a slice through the chunks in its accumulators; a second makes the slice's outputs, off that chain; and two
// more load the chunks that the block's slices share. How many slices a block has changes no bit.
//
// The scan leaves most of the GPU's arithmetic idle, so the norm runs beside it, and takes each chunk as soon
// as it is reported, while that is still in the L2 cache.
#include <algorithm>
#include <climits>
#include <cstdint>

#include "kernels/cuda/gdn_chunks.h"

namespace mekong::kernels::cuda {
namespace {

constexpr int kHeadSlices = kGdnHeadSize / kTileSize;
constexpr int kLoaderThreads = 2 * kWarpSize;
constexpr int kReportChunks = 4;  // a report may take as long as so many chunks
constexpr int kNormThreads = 256;
constexpr int kNormBlocksPerSm = 4;
// A quarter of a multiprocessor has registers for two warps of each.
constexpr int kScanRegisters = 208, kNormRegisters = 256 - kScanRegisters;

// What a slice's first warp passes to its second, transposed and lane by lane.
struct Handover {
  LeftTile s[kKeyTiles][kWarpSize];
  RightTile d[kChunkTiles][kWarpSize];
};

template <int kSlices, int kStages>
class Scan {
 public:
  static constexpr int kWorkThreads = 2 * kSlices * kWarpSize + kLoaderThreads;
  static constexpr int kThreads = kWorkThreads + kWarpSize;  // the last warp reports

  struct Stage {
    KeyHeadChunk keys;
    ValueHeadChunk head;
    Panel<kChunk, kTileSize> v[kSlices];
  };
  struct Memory {
    Stage stages[kStages];
    Handover handovers[kSlices];
  };

  __device__ Scan(const GatedDelta& op, const Chunks& chunks)
      : op_(op),
        chunks_(chunks),
        shared_(Shared<Memory>()),
        segment_(op.batch.segments[blockIdx.z]),
        head_(op, segment_, blockIdx.y),
        count_(DivideUp(segment_.rows, kChunk)) {}

  __device__ __forceinline__ void LoadChunks(int thread) const {
    const int first_chunk = chunks_.numbering.FirstBlock(blockIdx.z);
    for (int chunk = 0; chunk < count_ + kStages - 1; ++chunk) {
      if (chunk >= kStages - 1) {
        WaitForCopies<kStages - 2>();
        StartChunk();  // the oldest loaded one, which frees the stage before it
      }
      if (chunk < count_) StartLoad(first_chunk, chunk, thread);
      CommitCopies();
    }
  }

  // The solver, which read the ring, has ended.
  __device__ __forceinline__ void KeepInputs(int thread) const {
    const auto keep = [&](const int32_t* pages, int position) {
      head_.KeepInputs(head_.Ring(pages), position, position, thread, kLoaderThreads);
    };
    keep(op_.cache.state_pages[segment_.slot], segment_.commit_position);
    for (int i = 0; i < op_.batch.snapshot_count; ++i) {
      const Snapshot snapshot = op_.batch.snapshots[i];
      if (snapshot.segment == blockIdx.z) keep(snapshot.pages, snapshot.position);
    }
  }

  __device__ __forceinline__ void CarryState(int slice) const {
    const int32_t* pages = op_.cache.state_pages[segment_.slot];
    SumTile s[kKeyTiles];  // [value][key]
    if (segment_.position > 0) {
      ForEachPair(pages, slice,
                  [&](int i, int r, int c, float* at) { s[i].SetPair(r, c, Load<float2>(at)); });
    }
    const auto store = [&](const int32_t* to) {
      ForEachPair(to, slice, [&](int i, int r, int c, float* at) { Store(at, s[i].Pair(r, c)); });
    };

    int next_snapshot = 0;
    for (int chunk = 0; chunk < count_; ++chunk) {
      Advance(s, shared_.stages[chunk % kStages], slice);
      const int position = segment_.position + (chunk + 1) * kChunk;
      if (position < next_snapshot) continue;
      next_snapshot = INT_MAX;
      for (int i = 0; i < op_.batch.snapshot_count; ++i) {
        const Snapshot snapshot = op_.batch.snapshots[i];
        if (snapshot.segment != blockIdx.z) continue;
        if (snapshot.position == position) store(snapshot.pages);
        if (snapshot.position > position) next_snapshot = min(next_snapshot, snapshot.position);
      }
    }
    store(pages);
  }

  __device__ __forceinline__ void MakeOutputs(int slice) const {
    const Handover& handover = shared_.handovers[slice];
    for (int chunk = 0; chunk < count_; ++chunk) {
      const Stage& stage = shared_.stages[chunk % kStages];
      StartChunk();

      // What the queries read from the state before the chunk.
      SumTile o[kChunkTiles];  // [token][value]
#pragma unroll
      for (int i = 0; i < kKeyTiles; ++i) {
        const RightTile s = AsRight(handover.s[i][Lane()]);
#pragma unroll
        for (int n = 0; n < kChunkTiles; ++n) o[n].AddProduct(stage.keys.q.template Tile<LeftTile>(n, i), s);
      }
      MeetPartner(slice);

      // And from the chunk's own updates.
#pragma unroll
      for (int n = 0; n < kChunkTiles; ++n) {
        const float* decay = stage.head.since_start + n * kTileSize;
        o[n].ScaleRows(decay[TileRow(0)], decay[TileRow(1)]);
      }
#pragma unroll
      for (int m = 0; m < kChunkTiles; ++m) {
        const RightTile d = handover.d[m][Lane()];
#pragma unroll
        for (int n = m; n < kChunkTiles; ++n) o[n].AddProduct(stage.head.p.template Tile<LeftTile>(n, m), d);
      }
#pragma unroll
      for (int n = 0; n < kChunkTiles; ++n) {
        auto rounded = o[n].Rounded<LeftTile>();
        ForEachQuarter([&](int r, int c) {
          const int row = chunk * kChunk + n * kTileSize + TileRow(r);
          if (row < segment_.rows) Store(Values(row, slice) + TileColumn(c), rounded.Pair(r, c));
        });
      }
      if ((chunk + 1) % kReportChunks == 0 || chunk + 1 == count_) MeetReporter();
    }
  }

  // The fence waits for memory, which the other warps have no time for.
  __device__ __forceinline__ void ReportOutputs() const {
    int* done = chunks_.slices_done + chunks_.numbering.FirstBlock(blockIdx.z) * op_.heads.heads + blockIdx.y;
    for (int first = 0; first < count_; first += kReportChunks) {
      MeetReporter();
      __threadfence();
      if (Lane() < min(kReportChunks, count_ - first))
        atomicAdd(done + (first + Lane()) * op_.heads.heads, kSlices);
    }
  }

 private:
  // Past this, the chunk is loaded, the state is handed over, and every warp is done with the chunk before.
  __device__ static void StartChunk() { BarrierSync(1, kWorkThreads); }
  // Past this, D is handed over and the state has been taken.
  __device__ static void MeetPartner(int slice) { BarrierSync(2 + slice, 2 * kWarpSize); }
  // Past this, the block's outputs so far are written.
  __device__ static void MeetReporter() { BarrierSync(2 + kSlices, (kSlices + 1) * kWarpSize); }

  __device__ static int FirstValue(int slice) { return (blockIdx.x * kSlices + slice) * kTileSize; }
  __device__ Bf16* Values(int row, int slice) const {
    return op_.out[segment_.first_row + row] + blockIdx.y * kGdnHeadSize + FirstValue(slice);
  }

  template <class Visit>
  __device__ __forceinline__ void ForEachPair(const int32_t* pages, int slice, Visit visit) const {
    float* matrix = head_.StoredMatrix(pages) + FirstValue(slice) * kGdnHeadSize;
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      ForEachQuarter([&](int r, int c) {
        visit(i, r, c, matrix + TileRow(r) * kGdnHeadSize + i * kTileSize + TileColumn(c));
      });
    }
  }

  __device__ __forceinline__ void StartLoad(int first_chunk, int chunk, int thread) const {
    Stage& stage = shared_.stages[chunk % kStages];
    const HeadMap& heads = op_.heads;
    const int number = first_chunk + chunk;
    StartCopy<kLoaderThreads>(
        stage.keys, chunks_.key_heads[number * heads.shared_heads + heads.SharedHead(blockIdx.y)], thread);
    StartCopy<kLoaderThreads>(stage.head, chunks_.value_heads[number * heads.heads + blockIdx.y], thread);
    constexpr int kRowPieces = 2 * kSlices;
#pragma unroll
    for (int i = 0; i < kChunk * kRowPieces; i += kLoaderThreads) {
      const int token = (i + thread) / kRowPieces, piece = thread % kRowPieces, row = chunk * kChunk + token;
      CopyAsync(&stage.v[piece / 2].Piece(token, piece % 2),
                Values(min(row, segment_.rows - 1), 0) + piece * kPiece, row < segment_.rows);
    }
  }

  // Takes the slice over one chunk. Everything is transposed, so that each result is the next left operand.
  __device__ __forceinline__ void Advance(SumTile (&s)[kKeyTiles], const Stage& stage, int slice) const {
    Handover& handover = shared_.handovers[slice];
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) handover.s[i][Lane()] = s[i].Rounded<LeftTile>();
    StartChunk();

    // What each key recalls, and how far that is from its value.
    SumTile recalled[kChunkTiles];
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      const auto rounded = s[i].Rounded<LeftTile>();
#pragma unroll
      for (int n = 0; n < kChunkTiles; ++n) {
        recalled[n].AddProduct(rounded, stage.keys.k.template Tile<RightTile>(n, i));
      }
    }
    SumTile d[kChunkTiles];
#pragma unroll
    for (int m = 0; m < kChunkTiles; ++m) {
      auto error = stage.v[slice].template TransposedTile<LeftTile>(m, 0);
      ForEachQuarter([&](int r, int c) {
        const float2 v = UnpackBf16(error.Pair(r, c)), x = recalled[m].Pair(r, c);
        const auto decay = Load<float2>(stage.head.since_start + m * kTileSize + TileColumn(c));
        error.Pair(r, c) = PackF16(fmaf(-decay.x, x.x, v.x), fmaf(-decay.y, x.y, v.y));
      });
#pragma unroll
      for (int n = m; n < kChunkTiles; ++n)
        d[n].AddProductF16(error, stage.head.t.template Tile<RightTile>(n, m));
    }
#pragma unroll
    for (int n = 0; n < kChunkTiles; ++n) handover.d[n][Lane()] = d[n].Rounded<RightTile>();
    MeetPartner(slice);

    // The state after the chunk.
    const float whole = stage.head.since_start[kChunk - 1];
#pragma unroll
    for (SumTile& tile : s) tile.ScaleRows(whole, whole);
#pragma unroll
    for (int n = 0; n < kChunkTiles; ++n) {
      LeftTile decayed;
      ForEachQuarter([&](int r, int c) {
        const auto decay = Load<float2>(stage.head.until_end + n * kTileSize + TileColumn(c));
        decayed.Pair(r, c) = PackBf16(d[n].Pair(r, c).x * decay.x, d[n].Pair(r, c).y * decay.y);
      });
#pragma unroll
      for (int i = 0; i < kKeyTiles; ++i) {
        s[i].AddProduct(decayed, stage.keys.k.template TransposedTile<RightTile>(n, i));
      }
    }
  }

  const GatedDelta& op_;
  const Chunks& chunks_;
  Memory& shared_;
  const Segment segment_;
  const GdnHead head_;
  const int count_;  // the segment's chunks
};

// The grid is [a head's blocks, heads, segments].
template <int kSlices, int kStages>
__global__ void __maxnreg__(kScanRegisters)
    GdnScan(const __grid_constant__ GatedDelta op, const __grid_constant__ Chunks chunks) {
  WaitForPreviousKernel();
  const Scan<kSlices, kStages> scan(op, chunks);
  if (Warp() < kSlices) {
    scan.CarryState(Warp());
  } else if (Warp() < 2 * kSlices) {
    scan.MakeOutputs(Warp() - kSlices);
  } else if (threadIdx.x < scan.kWorkThreads) {
    scan.LoadChunks(threadIdx.x % kLoaderThreads);
    if (blockIdx.x == 0) scan.KeepInputs(threadIdx.x % kLoaderThreads);
  } else {
    scan.ReportOutputs();
  }
}

// By the whole block, in place.
__device__ __forceinline__ void NormChunk(const GatedDelta& op, const SegmentBlocks::Share& share, int head,
                                          const int* slices_done) {
  constexpr int kAtOnce = kNormThreads / kGdnPieces, kRounds = kChunk / kAtOnce;
  const int first_token = threadIdx.x / kGdnPieces, row = share.segment.first_row + share.first + first_token;
  const auto exists = [&](int round) { return first_token + round * kAtOnce < share.count; };
  const auto piece = [&](int round) {
    return op.out[row + round * kAtOnce] + head * kGdnHeadSize + PieceColumn();
  };
  const auto load = [](const Bf16* from) { return __ldcg(reinterpret_cast<const uint4*>(from)); };

  uint4 z[kRounds] = {}, read[kRounds] = {};
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    if (exists(i)) z[i] = load(GatePiece(op, row + i * kAtOnce, head));
  }
  if (threadIdx.x == 0 && share.count > 0) WaitForCount(slices_done, kHeadSlices);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    if (exists(i)) read[i] = load(piece(i));
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    float x[kPiece];
    UnpackPiece(x, read[i]);
    const uint4 result = GatedNorm(x, z[i], op.norm, op.epsilon);
    if (exists(i)) StoreGlobal(piece(i), result);
  }
}

// It starts only once every block of the scan has, and the scan never waits for it, so its own waits end. The
// blocks that find room beside the scan share out the `items`, which are chunks by heads.
__global__ void __maxnreg__(kNormRegisters)
    GdnNorm(const __grid_constant__ GatedDelta op, const __grid_constant__ Chunks chunks, int items) {
  while (true) {
    if (threadIdx.x == 0) Shared<int>() = atomicAdd(chunks.norms_begun, 1);
    __syncthreads();
    const int item = Shared<int>();
    if (item >= items) return WaitForPreviousKernel();
    NormChunk(op, chunks.numbering.Find(item / op.heads.heads), item % op.heads.heads,
              chunks.slices_done + item);
  }
}

template <int kSlices, int kStages>
bool TryScan(const GatedDelta& op, const Chunks& chunks, Stream& stream) {
  using Shape = Scan<kSlices, kStages>;
  constexpr int kBytes = sizeof(typename Shape::Memory);
  if (kBytes > stream.gpu().shared_bytes) return false;
  stream.Launch(GdnScan<kSlices, kStages>,
                {dim3(kHeadSlices / kSlices, op.heads.heads, op.batch.sequences), Shape::kThreads, kBytes},
                op, chunks);
  return true;
}

}  // namespace

void EnqueueGdnPrefill(const GatedDelta& op, Stream& stream) {
  const Batch& batch = op.batch;
  const int64_t most_chunks = batch.rows / kChunk + batch.sequences;
  const Chunks chunks = {{batch, kChunk},
                         stream.Scratch<KeyHeadChunk>(most_chunks * op.heads.shared_heads),
                         stream.Scratch<ValueHeadChunk>(most_chunks * op.heads.heads),
                         stream.Scratch<int>(most_chunks * op.heads.heads),
                         stream.Scratch<int>(1)};
  EnqueueGdnSolve(op, chunks, stream);

  // Two slices a block halve the loads, and one spreads few heads over more multiprocessors.
  static_assert(sizeof(Scan<1, 2>::Memory) <= kPortableSharedBytes);
  const bool few =
      batch.sequences * op.heads.heads <= std::max(stream.gpu().multiprocessors / kHeadSlices, 1);
  if (!(few ? TryScan<1, 3> : TryScan<2, 3>)(op, chunks, stream)) TryScan<1, 2>(op, chunks, stream);

  const int items = chunks.numbering.count() * op.heads.heads;
  stream.Launch(
      GdnNorm,
      {dim3(std::min(items, kNormBlocksPerSm * stream.gpu().multiprocessors)), kNormThreads, sizeof(int)}, op,
      chunks, items);
}

}  // namespace mekong::kernels::cuda
