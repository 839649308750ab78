// The tiled product for prefill on Hopper. A block stays on its multiprocessor for all its items. One
// warpgroup only copies, and runs ahead into the next item while the other two, with 64 weight rows each,
// multiply with wgmma and write. An item takes the narrowest wgmma that holds its tokens, which gives the
// same bits.
#include "kernels/cuda/tile_transfer.h"

namespace mekong::kernels::cuda {
namespace {

constexpr int kThreads = kTileThreads + kWarpgroupThreads;
constexpr int kCopierRegisters = 56, kMultiplierRegisters = 224;  // from 168 each
constexpr int kMaxTokens = 256;
constexpr int kMaxStages = 8, kStagesBytes = 204 * 1024;
constexpr int kNotedItems = 2;

// Of one slot of a ring that the copiers fill and the multipliers empty.
struct SlotBarriers {
  __device__ void Init() {
    InitBarrier(full, kWarpgroupThreads);
    InitBarrier(empty, kTileThreads / kWarpSize);
  }

  MemoryBarrier full, empty;
};

// One thread's way around such a ring. Each wait gives the next slot.
class Ring {
 public:
  __device__ Ring(SlotBarriers* barriers, int slots) : barriers_(barriers), slots_(slots) {}

  // In the first lap this asks for the phase before the first, which counts as over.
  __device__ int WaitUntilEmpty() { return Take(barriers_[next_].empty, lap_ ^ 1); }
  __device__ int WaitUntilFull() { return Take(barriers_[next_].full, lap_); }

  // By a whole warp that has no more use for the slot.
  __device__ void Release(int slot) const {
    __syncwarp();
    if (Lane() == 0) Arrive(barriers_[slot].empty);
  }

 private:
  __device__ int Take(MemoryBarrier& barrier, int parity) {
    WaitForPhase(barrier, parity);
    const int slot = next_;
    if (++next_ == slots_) next_ = 0, lap_ ^= 1;
    return slot;
  }

  SlotBarriers* barriers_;
  int slots_, next_ = 0, lap_ = 0;
};

struct Memory {
  std::byte stages[kStagesBytes];
  ResultMemory results[2];
  ItemNotes<kMaxTokens> notes[kNotedItems];
  SlotBarriers stage_barriers[kMaxStages], item_barriers[kNotedItems];
};

// Narrower tiles leave room for more stages.
struct Tiling {
  int stages, stage_bytes;
};

template <Family kFamily>
class Stages : public Ring {
 public:
  using Stage = cuda::Stage<kFamily, /*kWarpgroups=*/true>;

  __device__ explicit Stages(const Tiling& tiling)
      : Ring(Shared<Memory>().stage_barriers, tiling.stages), bytes_(tiling.stage_bytes) {}

  __device__ Stage operator[](int slot) const { return {Shared<Memory>().stages + slot * bytes_}; }

  __device__ int WaitToMultiply() {
    const int slot = WaitUntilFull();
    PublishToWarpgroups();
    return slot;
  }

 private:
  int bytes_;
};

template <Family kFamily>
__device__ void CopyItems(const Jobs& all, const Tiling& tiling) {
  using Stage = Stages<kFamily>::Stage;
  auto& memory = Shared<Memory>();
  Stages<kFamily> stages(tiling);
  Ring items(memory.item_barriers, kNotedItems);
  for (int index = blockIdx.x, count = all.Items(); index < count; index += gridDim.x) {
    const Item item = all.At(index);
    const Job& job = all.jobs[item.routed];
    Loader<Stage, kMaxTokens, kWarpgroupThreads> loader(job, item, 0);
    const int noted = items.WaitUntilEmpty();
    loader.FindInputs(all, item, memory.notes[noted]);
    Arrive(memory.item_barriers[noted].full);
#pragma unroll 1
    for (int step = 0; step < job.weight.steps; step += Stage::kSteps) {
      const int slot = stages.WaitUntilEmpty();
      loader.CopyWeights(step, stages[slot]);
      loader.CopyInputs(step, stages[slot]);
      ArriveAfterCopies(memory.stage_barriers[slot].full);
    }
  }
  CommitCopies();
  WaitForCopies<0>();
}

// Each stage's products are queued before those of the one before have ended.
template <int kTiles>
__device__ void Multiply(Stages<Family::kBf16>& stages, const Job& job, const float* /*token_scales*/,
                         float (&sums)[kTiles][4]) {
  int previous = -1;
#pragma unroll 1
  for (int step = 0; step < job.weight.steps; ++step) {
    const int slot = stages.WaitToMultiply();
    BeginWarpgroupMmas(sums);
#pragma unroll
    for (int byte = 0; byte < kStageRowBytes; byte += 32) {
      WarpgroupMma(sums, Descriptor(stages[slot].Weights(Warp() / 4 * 4), byte),
                   Descriptor(stages[slot].Inputs(), byte));
    }
    CommitWarpgroupMmas();
    WaitForWarpgroupMmas<1>(sums);
    if (previous >= 0) stages.Release(previous);
    previous = slot;
  }
  WaitForWarpgroupMmas<0>(sums);
  if (previous >= 0) stages.Release(previous);
}

// A block's sums are scaled, up to 128 tokens at a time, while the other warpgroup has the tensor cores.
template <int kTiles>
__device__ void Multiply(Stages<Family::kFp8>& stages, const Job& job, const float* token_scales,
                         float (&sums)[kTiles][4]) {
  constexpr int kPart = kTiles < 16 ? kTiles : 16;
  float unscaled[kPart][4] = {};
#pragma unroll 1
  for (int step = 0; step < job.weight.steps; step += 2) {
    const int slot = stages.WaitToMultiply();
    const auto scales = Load<float2>(stages[slot].Scales(Warp()) + Lane() / 4 * 2);
#pragma unroll
    for (int first = 0; first < kTiles; first += kPart) {
      BeginWarpgroupMmas(unscaled);
#pragma unroll
      for (int byte = 0; byte < kStageRowBytes; byte += 32) {
        WarpgroupMmaFp8(unscaled, Descriptor(stages[slot].Weights(Warp() / 4 * 4), byte),
                        Descriptor(stages[slot].Inputs() + 8 * first * kStageRowBytes, byte),
                        /*accumulate=*/byte > 0);
      }
      CommitWarpgroupMmas();
      WaitForWarpgroupMmas<0>(unscaled);
      if (first + kPart == kTiles) stages.Release(slot);
#pragma unroll
      for (int tile = 0; tile < kPart; ++tile) AddScaled(unscaled[tile], scales, sums[first + tile]);
    }
  }
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const auto scales = Load<float2>(token_scales + 8 * tile + Lane() % 4 * 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[tile][i] *= i % 2 ? scales.y : scales.x;
  }
}

// A lane's quarter of each of the four pieces that hold its rows, as DecodeQuarter takes them.
template <Codes kCodes>
__device__ void ReadQuarters(const std::byte* step, uint32_t (&words)[4], uint32_t (&more)[4]) {
  const std::byte* piece = step + PieceOffset(Lane() % 8 * 4 + Lane() / 8);
  LoadMatrices(words, piece);
  if constexpr (kCodes == Codes::kInt8) LoadMatrices(more, piece + kPlaneBytes);
  if constexpr (BitPlanes(kCodes) > 0) {
    const int q = Lane() % 4;
    const auto bits =
        Load<uint4>(step + kPlaneBytes + BitPlaneOf(kCodes, q) * kBitPlaneBytes + Lane() / 4 * 16);
#pragma unroll
    for (int j = 0; j < 4; ++j) more[j] = Word(bits, j) >> FirstBitOf(kCodes, q);
  }
}

// 16 columns are decoded into registers while the tensor cores have the 16 before. Between stages, where
// ptxas lets no product from registers stay under way, the other warpgroup keeps them busy.
template <Codes kCodes, int kTiles>
__device__ void MultiplyIntegers(Stages<Family::kInteger>& stages, const Job& job, float (&sums)[kTiles][4]) {
  const ScaleReader reader(job.weight.format.scaling, Lane());
  BlockScales scales = {};
#pragma unroll 1
  for (int step = 0; step < job.weight.steps; ++step) {
    const int slot = stages.WaitToMultiply();
    uint32_t words[4], more[4] = {};
    ReadQuarters<kCodes>(stages[slot].Weights(Warp()), words, more);
    scales.Follow<kCodes>(reader, stages[slot].Scales(Warp()), step);
    Line rows[2];
    uint32_t operands[4][4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j % 2 == 0 || kCodes == Codes::kInt6) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Line& own = scales.lines[0][half];
          rows[half] = {Shuffle(own.slope, Lane() / 4 * 4 + j), Shuffle(own.offset, Lane() / 4 * 4 + j)};
        }
      }
      DecodeQuarter<kCodes>(words[j], more[j], rows, operands[j]);
      Pin(operands[j]);
      BeginWarpgroupMmas(sums);
      WarpgroupMma(sums, operands[j], Descriptor(stages[slot].Inputs(), 32 * j));
    }
    CommitWarpgroupMmas();
    WaitForWarpgroupMmas<0>(sums);
    stages.Release(slot);
  }
}

template <int kTiles>
__device__ void Multiply(Stages<Family::kInteger>& stages, const Job& job, const float* /*token_scales*/,
                         float (&sums)[kTiles][4]) {
  VisitIntegerCodes(job.weight.format.codes,
                    [&](auto codes) { MultiplyIntegers<codes.value>(stages, job, sums); });
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) sums[i / 4][i % 4] *= kIntegerGain;
}

template <int kTokens, Family kFamily>
__device__ void MultiplyItem(const Jobs& all, const ItemNotes<kMaxTokens>& notes, Stages<kFamily>& stages) {
  const Job& job = all.jobs[notes.item.routed];
  float sums[1][kTokens / 8][4] = {};
  Multiply(stages, job, notes.scales, sums[0]);
  Results<1, kTokens / 8>{sums, Warp(), 0, job, notes.item, notes.output_rows}.Write(
      Shared<Memory>().results);
}

template <Family kFamily>
__device__ void MultiplyItems(const Jobs& all, const Tiling& tiling) {
  auto& memory = Shared<Memory>();
  Stages<kFamily> stages(tiling);
  Ring items(memory.item_barriers, kNotedItems);
  for (int index = blockIdx.x, count = all.Items(); index < count; index += gridDim.x) {
    const int noted = items.WaitUntilFull();
    const ItemNotes<kMaxTokens>& notes = memory.notes[noted];
    if (notes.item.tokens <= 64) {
      MultiplyItem<64>(all, notes, stages);
    } else if (notes.item.tokens <= 128) {
      MultiplyItem<128>(all, notes, stages);
    } else {
      MultiplyItem<kMaxTokens>(all, notes, stages);
    }
    items.Release(noted);
  }
}

template <Family kFamily>
__global__ void __launch_bounds__(kThreads, 1)
    WarpgroupKernel(const __grid_constant__ Jobs all, const __grid_constant__ Tiling tiling) {
  auto& memory = Shared<Memory>();
  if (threadIdx.x < kMaxStages) memory.stage_barriers[threadIdx.x].Init();
  if (threadIdx.x < kNotedItems) memory.item_barriers[threadIdx.x].Init();
  __syncthreads();
  WaitForPreviousKernel();
  if (threadIdx.x >= kTileThreads) {
    ShedRegisters<kCopierRegisters>();
    CopyItems<kFamily>(all, tiling);
  } else {
    ClaimRegisters<kMultiplierRegisters>();
    MultiplyItems<kFamily>(all, tiling);
  }
}

// A warp rounds a row to E4M3, after a power of two has brought its largest value between 128 and 256.
__global__ void NarrowKernel(Matrix<const Bf16> in, std::byte* out, float* scales) {
  WaitForPreviousKernel();
  const int row = blockIdx.x * (kTileThreads / kWarpSize) + Warp();
  if (row >= in.rows) return;
  float values[8], largest = 0x1p-100f;
#pragma unroll 4
  for (int column = 8 * Lane(); column < in.columns; column += 8 * kWarpSize) {
    LoadBf16x8(values, in[row] + column);
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, fabsf(value));
  }
  const float scale = __uint_as_float(ReduceMax(__float_as_uint(largest)) & 0x7f800000) / 128,
              inverse = 1 / scale;
  if (Lane() == 0) scales[row] = scale;
  const auto narrow = [&](int i) { return PackFp8(values[i] * inverse, values[i + 1] * inverse); };
#pragma unroll 4
  for (int column = 8 * Lane(); column < in.columns; column += 8 * kWarpSize) {
    LoadBf16x8(values, in[row] + column);
    Store(out + int64_t{row} * in.columns + column,
          uint2{narrow(0) | narrow(2) << 16, narrow(4) | narrow(6) << 16});
  }
}

void Narrow(Job& job, Stream& stream) {
  const Matrix<const Bf16> in = {reinterpret_cast<const Bf16*>(job.in.data), job.in.rows,
                                 job.weight.steps * kStepColumns, job.in.stride / int64_t{sizeof(Bf16)}};
  auto* bytes = stream.Scratch<std::byte>(int64_t{in.rows} * in.columns);
  auto* scales = stream.Scratch<float>(in.rows);
  stream.Launch(NarrowKernel, {dim3(DivideUp(in.rows, kTileThreads / kWarpSize)), kTileThreads}, in, bytes,
                scales);
  job.in = {bytes, in.rows, 0, in.columns};
  job.in_scales = scales;
}

void NarrowInputs(Job& dense, Job& routed, Stream& stream) {
  const bool same_input = routed.in.data == dense.in.data && routed.weight.steps == dense.weight.steps;
  if (dense.weight_tiles > 0) Narrow(dense, stream);
  if (dense.weight_tiles > 0 && same_input) {
    routed.in = dense.in;
    routed.in_scales = dense.in_scales;
  } else if (routed.weight_tiles > 0) {
    Narrow(routed, stream);
  }
}

// The wide tile reads a quarter less for its work, but may leave more multiprocessors idle in the last round.
int DenseTileTokens(Jobs all, const Gpu& gpu) {
  const auto rounds = [&](int tokens) { return DivideUp(all.Cut(tokens).dense_items, gpu.multiprocessors); };
  return 7 * rounds(kMaxTokens) <= 4 * rounds(kMaxTokens / 2) ? kMaxTokens : kMaxTokens / 2;
}

template <Family kFamily>
void Launch(const Jobs& all, Stream& stream) {
  const int bytes = Stages<kFamily>::Stage::Bytes(all.tile_tokens);
  stream.Launch(WarpgroupKernel<kFamily>,
                {dim3(min(all.MostItems(), stream.gpu().multiprocessors)), kThreads, sizeof(Memory)}, all,
                Tiling{min(kMaxStages, kStagesBytes / bytes), bytes});
}

}  // namespace

void EnqueueWarpgroups(Family family, int tile_tokens, Jobs all, Stream& stream) {
  static_assert(sizeof(Memory) <= 227 * 1024);
  if (all.jobs[1].weight_tiles == 0) tile_tokens = DenseTileTokens(all, stream.gpu());
  all.Cut(tile_tokens);
  if (family == Family::kBf16) return Launch<Family::kBf16>(all, stream);
  if (family == Family::kInteger) return Launch<Family::kInteger>(all, stream);
  NarrowInputs(all.jobs[0], all.jobs[1], stream);
  Launch<Family::kFp8>(all, stream);
}

}  // namespace mekong::kernels::cuda
