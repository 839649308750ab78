#include "kernels/cuda/tiled_product.h"

#include "kernels/cuda/tile_math.h"

namespace mekong::kernels::cuda {
namespace {

// A Product as the kernel sees it, with inputs of either format.
struct Job {
  PackedWeight weight;
  Matrix<const std::byte> in;
  const float* in_scales;  // [rows], for FP8 inputs
  Output out;
  SumOrder order;
  int weight_tiles = 0;
};

struct Jobs {
  Job jobs[2];  // the dense one, then the routed one
  int dense_items;
  Routes routes;
};

// What a block does in one go.
struct Item {
  int matrix;
  int first_row;  // of the weight
  int first_token, tokens;
  int group;
  const int* pairs;  // null unless routed

  __device__ int OutputRow(int token) const {
    return pairs ? pairs[first_token + token] : first_token + token;
  }
};

// Blocks that run together take a band of a few token tiles, so that both operands stay in L2.
template <int kTokens>
__device__ Item DenseItem(const Job& job, int index) {
  constexpr int kBand = 8;
  const int groups = job.order.Groups(), tile = index / groups;
  const int band = tile / (kBand * job.weight_tiles) * kBand, within = tile - band * job.weight_tiles;
  const int height = min(kBand, DivideUp(job.in.rows, kTokens) - band);
  const int first_token = (band + within % height) * kTokens;
  return {0,
          within / height * kTileRows,
          first_token,
          min(kTokens, job.in.rows - first_token),
          index % groups,
          nullptr};
}

template <class Math>
struct TileMemory {
  static constexpr int kResultStride = kTileRows + 8;  // so that eight tokens use all banks

  union {
    struct {
      std::byte inputs[Math::kStages][Math::kTokens * kStageRowBytes];
      std::byte weights[Math::kStages][kTileRows * Math::kPanels * kPanelRowBytes];
      float scales[Math::kFp8 ? Math::kStages : 1][kTileRows];
    } stages;
    Bf16 results[Math::kTokens][kResultStride];
  };
  int output_rows[Math::kTokens];
  float token_scales[Math::kTokens];
};

// One thread's share of the copies into each stage.
template <class Math>
class Loader {
 public:
  __device__ Loader(const Job& job, const Item& item, TileMemory<Math>& memory)
      : memory_(memory),
        weights_(job.weight.Values(item.matrix, item.first_row + WeightRow(), 16 * WeightChunk())),
        pass_bytes_(kPassRows / kStripRows * job.weight.Panels() * kPanelBytes),
        scales_(job.weight.Scale(item.matrix, item.first_row + Lane() / 4 * kStripRows) + Lane() % 4 * 4),
        tokens_(item.tokens) {}

  __device__ void FindInputs(const Job& job, const Item& item, int pairs_per_input) {
#pragma unroll
    for (int pass = 0; pass < kInputPasses; ++pass) {
      const int row = item.OutputRow(min(Token(pass), tokens_ - 1)) / pairs_per_input;
      input_chunks_[pass] = row * (job.in.stride / 16) + threadIdx.x % 8;
    }
    if (threadIdx.x >= Math::kTokens) return;
    const int row = item.OutputRow(min(static_cast<int>(threadIdx.x), tokens_ - 1));
    memory_.output_rows[threadIdx.x] = row + item.group * job.in.rows;
    if constexpr (Math::kFp8Inputs) memory_.token_scales[threadIdx.x] = job.in_scales[row / pairs_per_input];
  }

  __device__ void CopyWeights(int step, int stage) const {
    const int chunk = Math::kPanels == 2 ? WeightChunk() ^ Math::Swizzle(WeightRow()) : WeightChunk();
    std::byte* to = memory_.stages.weights[stage] + 16 * (WeightRow() * kRowChunks + chunk);
    const std::byte* from = weights_ + step * Math::kPanels * kPanelBytes;
#pragma unroll
    for (int pass = 0; pass < kTileRows / kPassRows; ++pass) {
      CopyAsync(to + pass * 16 * kTileThreads, from + pass * pass_bytes_);
    }
    if (Math::kFp8 && Warp() == 0) {
      CopyAsync(memory_.stages.scales[stage] + 4 * Lane(), scales_ + step * Math::kPanels / 2 * kStripRows);
    }
  }

  __device__ void CopyInputs(const Job& job, int step, int stage) const {
    const auto* from = reinterpret_cast<const uint4*>(job.in.data + step * kStageRowBytes);
    std::byte* to = memory_.stages.inputs[stage] + 16 * (threadIdx.x ^ Math::Swizzle(Token(0)));
#pragma unroll
    for (int pass = 0; pass < kInputPasses; ++pass) {
      CopyAsync(to + pass * 16 * kTileThreads, from + input_chunks_[pass], Token(pass) < tokens_);
    }
  }

 private:
  static constexpr int kRowChunks = Math::kPanels * kPanelRowBytes / 16;
  static constexpr int kPassRows = kTileThreads / kRowChunks;
  static constexpr int kInputPasses = Math::kTokens * kStageRowBytes / 16 / kTileThreads;

  __device__ static int WeightRow() { return threadIdx.x / kRowChunks; }
  __device__ static int WeightChunk() { return threadIdx.x % kRowChunks; }
  __device__ static int Token(int pass) { return (pass * kTileThreads + threadIdx.x) / 8; }

  TileMemory<Math>& memory_;
  const std::byte* weights_;
  int pass_bytes_;
  const float* scales_;
  int tokens_;
  uint32_t input_chunks_[kInputPasses];
};

// Calls visit(strip, first of 8 tokens, a lane's sums) for the whole warp, wherever there is a token.
template <class Math, class Visit>
__device__ void ForEachResult(const Math& math, const Item& item, const TileMemory<Math>& memory,
                              Visit visit) {
#pragma unroll
  for (int tile = 0; tile < Math::kTiles; ++tile) {
    const int token = Math::FirstToken() + 8 * tile;
    if (token >= item.tokens) break;
    const float2 scales =
        Math::kFp8Inputs ? Load<float2>(memory.token_scales + token + Lane() % 4 * 2) : float2{1, 1};
#pragma unroll
    for (int strip = 0; strip < Math::kStrips; ++strip) {
      const float (&sums)[4] = math.sums[strip][tile];
      visit(Math::FirstStrip() + strip, token,
            float4{sums[0] * scales.x, sums[1] * scales.y, sums[2] * scales.x, sums[3] * scales.y});
    }
  }
}

template <class Math>
__device__ void WriteFloats(const Math& math, const Job& job, const Item& item,
                            const TileMemory<Math>& memory) {
  const Matrix<float> out = {static_cast<float*>(job.out.data), 0, job.out.columns, job.out.stride};
  ForEachResult(math, item, memory, [&](int strip, int first_token, float4 sums) {
    const int column = item.first_row + strip * kStripRows + Lane() / 4;
    const auto write = [&](int token, float top, float bottom) {
      if (token >= item.tokens) return;
      float* row = out[memory.output_rows[token]];
      if (column < out.columns) row[column] = top;
      if (column + 8 < out.columns) row[column + 8] = bottom;
    };
    write(first_token + Lane() % 4 * 2, sums.x, sums.z);
    write(first_token + Lane() % 4 * 2 + 1, sums.y, sums.w);
  });
}

// Turns the tile around in shared memory, so that it is written 16 bytes at a time.
template <class Math>
__device__ void WriteBf16(const Math& math, const Job& job, const Item& item, TileMemory<Math>& memory) {
  const bool swiglu = job.weight.swiglu;
  ForEachResult(math, item, memory, [&](int strip, int first_token, float4 sums) {
    Bf16* to = memory.results[first_token + Lane() / 4] + strip * job.weight.StripOutputs() + Lane() % 4 * 2;
    if (swiglu) {
      Store(to, Transpose(PackBf16(Swiglu(sums.x, sums.z), Swiglu(sums.y, sums.w))));
    } else {
      Store(to, Transpose(PackBf16(sums.x, sums.y)));
      Store(to + 8, Transpose(PackBf16(sums.z, sums.w)));
    }
  });
  __syncthreads();

  const int row_threads = job.weight.TileOutputs() / 8, offset = threadIdx.x % row_threads * 8;
  const int column = (swiglu ? item.first_row / 2 : item.first_row) + offset, left = job.out.columns - column;
  for (int token = threadIdx.x / row_threads; token < item.tokens; token += kTileThreads / row_threads) {
    Bf16* to = static_cast<Bf16*>(job.out.data) + memory.output_rows[token] * job.out.stride + column;
    const Bf16* from = memory.results[token] + offset;
    if (left >= 8) {
      Store(to, Load<uint4>(from));
    } else {
#pragma unroll 1
      for (int i = 0; i < left; ++i) to[i] = from[i];
    }
  }
}

template <class Math>
__device__ void MultiplyTile(const Job& job, const Item& item, int pairs_per_input) {
  constexpr int kAhead = Math::kStages - Math::kBusyStages;
  auto& memory = Shared<TileMemory<Math>>();
  const int group_steps = job.order.group_slices * job.order.slice_steps, first = item.group * group_steps;
  const int steps = min(group_steps, job.weight.Panels() / Math::kPanels - first);

  // Fill the pipeline. Weights need not wait for the previous kernel.
  Loader<Math> loader(job, item, memory);
#pragma unroll 1
  for (int step = 0; step < min(kAhead, steps); ++step) loader.CopyWeights(first + step, step);
  WaitForPreviousKernel();
  loader.FindInputs(job, item, pairs_per_input);
#pragma unroll 1
  for (int step = 0; step < kAhead; ++step) {
    if (step < steps) loader.CopyInputs(job, first + step, step);
    CommitCopies();
  }

  // The barrier shows one stage to all warps, and tells that they are done with the one to be refilled.
  Math math(item.tokens, job.order);
#pragma unroll 1
  for (int step = 0, current = 0, refill = kAhead; step < steps; ++step) {
    WaitForCopies<kAhead - 1>();
    Math::Publish();
    __syncthreads();
    const Stage stage = {memory.stages.weights[current], memory.stages.inputs[current],
                         memory.stages.scales[Math::kFp8 ? current : 0]};
    math.Start(stage);
    if (step + kAhead < steps) {
      loader.CopyWeights(first + step + kAhead, refill);
      loader.CopyInputs(job, first + step + kAhead, refill);
    }
    CommitCopies();
    math.Finish(stage);
    current = current + 1 < Math::kStages ? current + 1 : 0;
    refill = refill + 1 < Math::kStages ? refill + 1 : 0;
  }
  math.End();
  __syncthreads();

  if (job.out.floats) {
    WriteFloats(math, job, item, memory);
  } else {
    WriteBf16(math, job, item, memory);
  }
  __syncthreads();
}

__device__ Item RoutedItem(const Jobs& all, int index) {
  const int weight_tiles = all.jobs[1].weight_tiles;
  const ExpertTile tile = all.routes.tiles[index / weight_tiles];
  return {tile.expert, index % weight_tiles * kTileRows, tile.first, tile.tokens, 0, all.routes.pairs};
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
  const int weight_tiles = all.jobs[1].weight_tiles, grid = gridDim.x;
  const int items = all.dense_items + (weight_tiles > 0 ? *all.routes.tile_count * weight_tiles : 0);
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
    const bool routed = index >= all.dense_items;
    const Job& job = all.jobs[routed];
    const Item item =
        routed ? RoutedItem(all, index - all.dense_items) : DenseItem<Math::kTokens>(job, index);
    const int pairs_per_input = routed ? all.routes.pairs_per_input : 1;
    using Narrow = Math::Narrow;
    if (Narrow::kTokens < Math::kTokens && item.tokens <= Narrow::kTokens) {
      MultiplyTile<Narrow>(job, item, pairs_per_input);
    } else {
      MultiplyTile<Math>(job, item, pairs_per_input);
    }
    const Schedule schedule = WaitAndSchedule<Math>(all);
    index += schedule.blocks;
    if (index >= schedule.items) return;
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

template <class Math>
void LaunchWith(Jobs all, Stream& stream) {
  const Job& dense = all.jobs[0];
  all.dense_items = dense.weight_tiles * DivideUp(dense.in.rows, Math::kTokens) * dense.order.Groups();
  const int most_items = all.dense_items + all.jobs[1].weight_tiles * all.routes.most_tiles;
  int blocks = min(most_items, Math::kBlocksPerSm * stream.gpu().multiprocessors);
  if (Math::kMemoryBound && most_items == all.dense_items && blocks > 0)
    blocks = EvenBlocks(most_items, blocks);
  const size_t shared_bytes = max(sizeof(TileMemory<Math>), sizeof(TileMemory<typename Math::Narrow>));
  stream.Launch(TiledKernel<Math>, {dim3(blocks), kTileThreads, shared_bytes}, all);
}

template <bool kFp8>
void Launch(bool warpgroups, int tile_tokens, const Jobs& all, Stream& stream) {
  static_assert(sizeof(TileMemory<WarpMath<kFp8, 32>>) <= kPortableSharedBytes &&
                sizeof(TileMemory<WarpMath<kFp8, 64>>) <= kPortableSharedBytes &&
                sizeof(TileMemory<WarpMath<kFp8, 128>>) <= kPortableSharedBytes);
  if (warpgroups && tile_tokens == 256) return LaunchWith<WarpgroupMath<kFp8, kFp8 ? 128 : 256>>(all, stream);
  if (warpgroups) return LaunchWith<WarpgroupMath<kFp8, 128>>(all, stream);
  if (tile_tokens == 32) return LaunchWith<WarpMath<kFp8, 32>>(all, stream);
  if (tile_tokens == 64) return LaunchWith<WarpMath<kFp8, 64>>(all, stream);
  LaunchWith<WarpMath<kFp8, 128>>(all, stream);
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

void Narrow(Matrix<const Bf16> in, Job& job, Stream& stream) {
  auto* bytes = stream.Scratch<std::byte>(int64_t{in.rows} * in.columns);
  auto* scales = stream.Scratch<float>(in.rows);
  stream.Launch(NarrowKernel, {dim3(DivideUp(in.rows, kTileThreads / kWarpSize)), kTileThreads}, in, bytes,
                scales);
  job.in = {bytes, in.rows, 0, in.columns};
  job.in_scales = scales;
}

}  // namespace

int TileTokens(Phase phase, int tokens, const Gpu& gpu) {
  if (phase == Phase::kPrefill && gpu.hopper) return 128;
  return tokens <= 32 ? 32 : tokens <= 64 ? 64 : 128;
}

void EnqueueTiled(Phase phase, int tile_tokens, const Product& dense, const Product& routed,
                  const Routes& routes, Stream& stream) {
  Jobs all = {{MakeJob(dense), MakeJob(routed)}, 0, routes};
  const bool has_dense = dense.out.columns > 0, has_routed = routed.out.columns > 0;
  if (has_dense && has_routed && dense.weight.fp8 != routed.weight.fp8) {
    EnqueueTiled(phase, tile_tokens, dense, {}, {}, stream);
    return EnqueueTiled(phase, tile_tokens, {}, routed, routes, stream);
  }
  const bool warpgroups = phase == Phase::kPrefill && stream.gpu().hopper;
  const bool fp8 = has_dense ? dense.weight.fp8 : routed.weight.fp8;

  if (warpgroups && fp8) {
    const bool same_input = routed.in.data == dense.in.data && routed.in.columns == dense.in.columns;
    if (has_dense) Narrow(dense.in, all.jobs[0], stream);
    if (has_dense && same_input) {
      all.jobs[1].in = all.jobs[0].in;
      all.jobs[1].in_scales = all.jobs[0].in_scales;
    } else if (has_routed) {
      Narrow(routed.in, all.jobs[1], stream);
    }
  }
  // The widest tile reads the least, but needs enough work to leave no multiprocessor idle for long.
  const int wide_items = all.jobs[0].weight_tiles * (dense.in.rows / 256);
  if (warpgroups && !has_routed && wide_items >= 2 * stream.gpu().multiprocessors) tile_tokens = 256;
  (fp8 ? Launch<true> : Launch<false>)(warpgroups, tile_tokens, all, stream);
}

}  // namespace mekong::kernels::cuda
