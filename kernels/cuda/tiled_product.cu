// The tiled product with mma.sync: all of decode, and prefill on GPUs other than Hopper.
#include "kernels/cuda/tiled_product.h"

#include "kernels/cuda/tile_transfer.h"

namespace mekong::kernels::cuda {
namespace {

// A warp multiplies kStrips strips by kTiles times 8 tokens, in the same steps and slices as StreamSlice.
template <Family kFamily, int kTileTokens>
class WarpMath {
 public:
  using Stage = cuda::Stage<kFamily, /*kWarpgroups=*/false>;
  static constexpr int kTokens = kTileTokens;
  static constexpr int kStrips = kTokens == 128 ? 2 : 1, kTiles = kTokens / 8 / kStrips;
  static constexpr int kStages = 97 * 1024 / Stage::Bytes(kTokens);
  static constexpr int kBlocksPerSm =
      kTokens > (kFamily == Family::kInteger ? 32 : 64) ? 1 : 2;  // by registers
  static constexpr bool kMemoryBound = kTokens < 128;

  __device__ static int FirstStrip() { return Warp() / kStrips * kStrips; }
  __device__ static int FirstToken() { return Warp() % kStrips * kTiles * 8; }

  __device__ WarpMath(const Job& job, int tokens)
      : job_(job),
        reader_(kFamily == Family::kFp8 ? Scaling::kFloat128 : job.weight.format.scaling, Lane()),
        tokens_(tokens),
        steps_left_(job.order.slice_steps) {}

  __device__ void Multiply(Stage stage, int step) {
    WeightOperand<kFamily> operands[kStrips];
    if constexpr (kFamily == Family::kInteger) {
      VisitIntegerCodes(job_.weight.format.codes,
                        [&](auto codes) { Read<codes.value>(stage, step, operands); });
    } else {
      Read<kFamily == Family::kFp8 ? Codes::kFp8 : Codes::kBf16>(stage, step, operands);
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      // An expert's tile is often nearly empty. Larger tiles ask seldom, so that their products overlap.
      if ((kTokens == 32 || (kTokens == 128 && tile == kTiles / 2)) && FirstToken() + 8 * tile >= tokens_)
        break;
      const int token = FirstToken() + 8 * tile + Lane() / 4;
      InputStep<kFamily> in;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        in.chunks[i] = ReadChunk(stage.Inputs(), token, InputStep<kFamily>::Chunk(i));
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) operands[strip].Multiply(in, slice_[strip][tile]);
    }
    if (--steps_left_ == 0) EndSlice();
  }

  __device__ void EndSlice() {
    steps_left_ = job_.order.slice_steps;
#pragma unroll
    for (int i = 0; i < kStrips * kTiles * 4; ++i) {
      float& slice = slice_[i / 4 / kTiles][i / 4 % kTiles][i % 4];
      sums[i / 4 / kTiles][i / 4 % kTiles][i % 4] += slice * kGain<kFamily>;
      slice = 0;
    }
  }

  float sums[kStrips][kTiles][4] = {};

 private:
  __device__ static uint4 ReadChunk(const std::byte* rows, int row, int chunk) {
    return Load<uint4>(rows + row * kStageRowBytes + 16 * (chunk ^ Stage::Swizzle(row)));
  }

  template <Codes kCodes>
  __device__ void Read(Stage stage, int step, WeightOperand<kFamily> (&operands)[kStrips]) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const std::byte* from = stage.Weights(FirstStrip() + strip);
      WeightStep<kCodes> weights;
      if constexpr (Stage::kWeightsInRows) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          weights.chunks[i] = ReadChunk(from, i % 2 * 8 + Lane() / 4, i / 2 * 4 + Lane() % 4);
      } else {
        weights.Read(from, Lane());
        scales_[strip].template Follow<kCodes>(reader_, stage.Scales(FirstStrip() + strip), step);
      }
      operands[strip] = weights.Decode(scales_[strip], 0);
    }
  }

  const Job& job_;
  ScaleReader reader_;
  BlockScales scales_[kStrips] = {};
  float slice_[kStrips][kTiles][4] = {};
  int tokens_, steps_left_;
};

template <class Math>
struct TileMemory {
  union {
    std::byte stages[Math::kStages][Math::Stage::Bytes(Math::kTokens)];
    ResultMemory results[2];
  };
  ItemNotes<Math::kTokens> notes;
};

template <class Math>
__device__ void MultiplyTile(const Jobs& all, const Item& item) {
  constexpr int kAhead = Math::kStages - 1;
  auto& memory = Shared<TileMemory<Math>>();
  const Job& job = all.jobs[item.routed];
  const int group_steps = job.order.group_slices * job.order.slice_steps, first = item.group * group_steps;
  const int steps = min(group_steps, job.weight.steps - first);

  // Fill the pipeline. Weights need not wait for the previous kernel.
  Loader<typename Math::Stage, Math::kTokens, kTileThreads> loader(job, item, first);
#pragma unroll 1
  for (int step = 0; step < min(kAhead, steps); ++step)
    loader.CopyWeights(first + step, {memory.stages[step]});
  WaitForPreviousKernel();
  loader.FindInputs(all, item, memory.notes);
#pragma unroll 1
  for (int step = 0; step < kAhead; ++step) {
    if (step < steps) loader.CopyInputs(first + step, {memory.stages[step]});
    CommitCopies();
  }

  // The barrier shows one stage to all warps, and tells that they are done with the one to be refilled.
  Math math(job, item.tokens);
#pragma unroll 1
  for (int step = 0, current = 0, refill = kAhead; step < steps; ++step) {
    WaitForCopies<kAhead - 1>();
    __syncthreads();
    if (step + kAhead < steps) {
      loader.CopyWeights(first + step + kAhead, {memory.stages[refill]});
      loader.CopyInputs(first + step + kAhead, {memory.stages[refill]});
    }
    CommitCopies();
    math.Multiply({memory.stages[current]}, step);
    refill = current;
    current = current + 1 < Math::kStages ? current + 1 : 0;
  }
  math.EndSlice();
  __syncthreads();

  Results<Math::kStrips, Math::kTiles>{math.sums, Math::FirstStrip(), Math::FirstToken(),
                                       job,       memory.notes.item,  memory.notes.output_rows}
      .Write(memory.results);
  __syncthreads();
}

struct Schedule {
  int items;
  int blocks;  // that take part
};

// Where memory sets the pace, half of the blocks can keep it busy but a few stragglers cannot, so only as
// many take part as will make the last round a full one.
MEKONG_HOST_DEVICE int EvenBlocks(int items, int most) { return DivideUp(items, DivideUp(items, most)); }

template <class Math>
__device__ Schedule WaitAndSchedule(const Jobs& all) {
  WaitForPreviousKernel();
  const int items = all.Items(), grid = gridDim.x;
  if (!Math::kMemoryBound || items <= grid) return {items, min(items, grid)};
  // Blocks with a dense item have begun it already.
  return {items, max(min(all.dense_items, grid), EvenBlocks(items, grid))};
}

// The grid at most fills the GPU, and its blocks share out the items, whose number only the device knows.
template <class Math>
__global__ void __launch_bounds__(kTileThreads, Math::kBlocksPerSm)
    TiledKernel(const __grid_constant__ Jobs all) {
  int index = blockIdx.x;
  if (index >= all.dense_items && index >= WaitAndSchedule<Math>(all).blocks) return;
  while (true) {
    MultiplyTile<Math>(all, all.At(index));
    const Schedule schedule = WaitAndSchedule<Math>(all);
    index += schedule.blocks;
    if (index >= schedule.items) return;
  }
}

template <class Math>
void LaunchWith(Jobs all, Stream& stream) {
  static_assert(sizeof(TileMemory<Math>) <= kPortableSharedBytes);
  const int most_items = all.Cut(Math::kTokens).MostItems();
  int blocks = min(most_items, Math::kBlocksPerSm * stream.gpu().multiprocessors);
  if (Math::kMemoryBound && most_items == all.dense_items && blocks > 0)
    blocks = EvenBlocks(most_items, blocks);
  stream.Launch(TiledKernel<Math>, {dim3(blocks), kTileThreads, sizeof(TileMemory<Math>)}, all);
}

template <Family kFamily>
void Launch(int tile_tokens, const Jobs& all, Stream& stream) {
  if (tile_tokens == 32) return LaunchWith<WarpMath<kFamily, 32>>(all, stream);
  if (tile_tokens == 64) return LaunchWith<WarpMath<kFamily, 64>>(all, stream);
  LaunchWith<WarpMath<kFamily, 128>>(all, stream);
}

Job MakeJob(const Product& product) {
  const Matrix<const Bf16>& in = product.in;
  const int tile_outputs = product.out.floats ? kTileRows : product.weight.TileOutputs();
  return {product.weight,
          {reinterpret_cast<const std::byte*>(in.data), in.rows, 0, in.stride * int64_t{sizeof(Bf16)}},
          nullptr,
          product.out,
          product.order,
          DivideUp(product.out.columns, tile_outputs)};
}

}  // namespace

int TileTokens(Phase phase, int tokens, const Gpu& gpu) {
  if (phase == Phase::kPrefill && gpu.hopper) return tokens <= 192 ? 128 : 256;
  return tokens <= 32 ? 32 : tokens <= 64 ? 64 : 128;
}

void EnqueueTiled(Phase phase, int tile_tokens, const Product& dense, const Product& routed,
                  const Routes& routes, Stream& stream) {
  const bool has_dense = dense.out.columns > 0, has_routed = routed.out.columns > 0;
  const Family family = FamilyOf((has_dense ? dense : routed).weight.format.codes);
  if (has_routed && FamilyOf(routed.weight.format.codes) != family) {
    EnqueueTiled(phase, tile_tokens, dense, {}, {}, stream);
    return EnqueueTiled(phase, tile_tokens, {}, routed, routes, stream);
  }
  const Jobs all = {{MakeJob(dense), MakeJob(routed)}, routes};
  if (phase == Phase::kPrefill && stream.gpu().hopper)
    return EnqueueWarpgroups(family, tile_tokens, all, stream);
  if (family == Family::kBf16) return Launch<Family::kBf16>(tile_tokens, all, stream);
  if (family == Family::kFp8) return Launch<Family::kFp8>(tile_tokens, all, stream);
  Launch<Family::kInteger>(tile_tokens, all, stream);
}

}  // namespace mekong::kernels::cuda
