// A few decode rows take two kernels, which stream each row's experts on their own. More rows are sorted by
// expert and multiplied in tiles. All round each expert's output to bf16, and give the same bits.
#include "kernels/experts.h"

#include "kernels/cuda/enqueue.h"
#include "kernels/cuda/routing.h"
#include "kernels/cuda/streamed_product.h"
#include "kernels/cuda/tiled_product.h"

namespace mekong::kernels::cuda {
namespace {

// Up to here, few rows share an expert, and those that do meet in L2.
constexpr int kMaxStreamedRows = 8;
constexpr int kMaxTerms = kMaxExpertsPerToken + 1;
constexpr int kThreads = 256;

SumOrder UpOrder(const Experts& op) {
  const int steps = op.in.columns / kStepColumns;
  if (op.phase == Phase::kPrefill) return SumOrder::Whole(steps);
  return SumOrder::Cut(steps, FullSlices(PackedWeight(op.up), kThreads / kWarpSize), 1);
}

// Zero on a rank that holds no routed expert.
int RoutedWidth(const Experts& op) { return op.up.shape.count > 0 ? op.up.shape.outputs() : 0; }

// The routed experts' weight, and the shared one's.
struct Weights {
  bool HasIntegers() const { return of[0].format.integer() || of[1].format.integer(); }

  PackedWeight of[2];
};

struct UpMemory {
  SliceSums<1> slices;
  int matrix;
};

// The grid is strips by terms by rows. The shared expert comes first, in `hidden` too, since it need not wait
// for the router.
template <bool kIntegers>
__global__ void __maxnreg__(kIntegers ? 96 : 80)
    StreamedUpKernel(const __grid_constant__ Experts op, const __grid_constant__ Weights weights,
                     SumOrder order, Matrix<Bf16> hidden) {
  auto& memory = Shared<UpMemory>();
  const bool shared = blockIdx.y == 0;
  const int row = blockIdx.z;
  Strip strip = {weights.of[shared], 0, static_cast<int>(blockIdx.x)};
  if (strip.index * kStripRows >= (shared ? op.shared_up : op.up).shape.rows) return WaitForPreviousKernel();
  if (!shared) {
    WaitForPreviousKernel();
    if (Warp() == 0) {
      const Pick pick = PickExperts(op, row, blockIdx.y);
      if (Lane() == blockIdx.y - 1) memory.matrix = HeldMatrix(op, pick.expert);
    }
    __syncthreads();
    strip.matrix = memory.matrix;
    if (strip.matrix < 0) return;
  }
  VisitCodes<kIntegers>(strip.weight.format.codes, [&](auto codes) {
    StreamOwnSlice<codes.value, 1>(strip, order, Warp(), op.in.Rows(row, 1), memory.slices);
  });
  __syncthreads();
  if (Warp() > 0) return;
  WriteSums(JoinSlices<1>(memory.slices, order, 0), strip.index, /*swiglu=*/true, Output(hidden),
            [&](int token) { return token == 0 ? static_cast<int>(row * gridDim.y + blockIdx.y) : -1; });
}

struct DownMemory {
  Term terms[kMaxTerms];
  Bf16 results[kMaxTerms][kStripRows];
};

// The grid is strips by rows, with a warp for each term. The router's kernel ended before StreamedUpKernel
// let this one start, so it finds its experts and starts on their weights without waiting.
template <bool kIntegers>
__global__ void __maxnreg__(96)
    StreamedDownKernel(const __grid_constant__ Experts op, const __grid_constant__ Weights weights,
                       Matrix<const Bf16> hidden) {
  auto& memory = Shared<DownMemory>();
  const int row = blockIdx.y, terms = op.per_token + 1;
  if (Warp() == 0) {
    const Term term = Route(op, row);
    if (Lane() < terms) memory.terms[Lane()] = term;
  }
  __syncthreads();

  const int matrix = memory.terms[Warp()].matrix;
  const bool shared = Warp() == op.per_token;
  const Strip strip = {weights.of[shared], max(matrix, 0), static_cast<int>(blockIdx.x)};
  const int steps = matrix >= 0 ? strip.weight.steps : 0;
  uint32_t pair = 0;
  VisitCodes<kIntegers>(strip.weight.format.codes, [&](auto codes) {
    float sums[1][4] = {};
    StreamSlice<codes.value, 1>(strip, 0, steps, hidden.Rows(row * terms + (shared ? 0 : Warp() + 1), 1),
                                sums);
    const float4 finished = Finished<codes.value>(sums[0]);
    pair = PackBf16(finished.x, finished.z);
  });
  if (Lane() % 4 == 0) {
    memory.results[Warp()][Lane() / 4].bits = pair;
    memory.results[Warp()][Lane() / 4 + 8].bits = pair >> 16;
  }
  __syncthreads();

  if (threadIdx.x >= kStripRows) return;
  float total = 0;
#pragma unroll 4
  for (int i = 0; i < terms; ++i) {
    const Term term = memory.terms[i];
    if (term.matrix >= 0) total = fmaf(term.weight, ToFloat(memory.results[i][threadIdx.x]), total);
  }
  op.out[row][strip.index * kStripRows + threadIdx.x].bits = PackBf16(total, 0);
}

Matrix<Bf16> ScratchRows(int rows, int columns, Stream& stream) {
  return {stream.Scratch<Bf16>(int64_t{rows} * columns), rows, columns, columns};
}

void EnqueueStreamed(const Experts& op, Stream& stream) {
  const int rows = op.in.rows, terms = op.per_token + 1,
            width = max(RoutedWidth(op), op.shared_up.shape.outputs());
  const Matrix<Bf16> hidden = ScratchRows(rows * terms, width, stream);
  const SumOrder order = UpOrder(op);
  const Weights up = {{PackedWeight(op.up), PackedWeight(op.shared_up)}};
  const Weights down = {{PackedWeight(op.down), PackedWeight(op.shared_down)}};
  // At least one strip, since the second kernel counts on the first.
  stream.Launch(up.HasIntegers() ? StreamedUpKernel<true> : StreamedUpKernel<false>,
                {dim3(max(1, width / 8), terms, rows), order.slices * kWarpSize, sizeof(UpMemory)}, op, up,
                order, hidden);
  stream.Launch(down.HasIntegers() ? StreamedDownKernel<true> : StreamedDownKernel<false>,
                {dim3(op.out.columns / kStripRows, rows), terms * kWarpSize, sizeof(DownMemory)}, op, down,
                hidden);
}

struct Sorting {
  Term* terms;  // [rows, per_token + 1]
  int* counts;  // [matrices + 1] counters; the last one counts blocks
  int* pairs;   // [matrices, rows]
  ExpertTile* tiles;
  int* tile_count;
  int tile_tokens;
};

struct SortMemory {
  int last;
  int tiles;
};

// A warp routes each row, and the last block cuts the experts' lists into tiles. Their order varies from run
// to run, but no sum depends on it.
__global__ void __launch_bounds__(kThreads) SortKernel(const __grid_constant__ Experts op, Sorting to) {
  auto& memory = Shared<SortMemory>();
  const int row = blockIdx.x * (kThreads / kWarpSize) + Warp(), rows = op.in.rows,
            matrices = op.up.shape.count;
  if (threadIdx.x == 0) memory.tiles = 0;
  WaitForPreviousKernel();
  if (row < rows) {
    const Term term = Route(op, row);
    if (Lane() <= op.per_token) to.terms[row * (op.per_token + 1) + Lane()] = term;
    if (Lane() < op.per_token && term.matrix >= 0) {
      to.pairs[term.matrix * rows + atomicAdd(to.counts + term.matrix, 1)] = row * op.per_token + Lane();
    }
  }
  if (!ArrivesLast(to.counts + matrices, gridDim.x, memory.last)) return;

  for (int matrix = threadIdx.x; matrix < matrices; matrix += kThreads) {
    const int count = atomicExch(to.counts + matrix, 0);
    ExpertTile* tile = to.tiles + atomicAdd(&memory.tiles, DivideUp(count, to.tile_tokens));
    for (int first = 0; first < count; first += to.tile_tokens) {
      *tile++ = {matrix, matrix * rows + first, min(to.tile_tokens, count - first)};
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) *to.tile_count = memory.tiles;
}

// A thread for each 8 outputs. `routed` has a row for each pair.
__global__ void __launch_bounds__(kThreads)
    CombineKernel(const Term* all_terms, int per_token, Matrix<const Bf16> routed, Matrix<const Bf16> shared,
                  Matrix<Bf16> out) {
  WaitForPreviousKernel();
  const int row = blockIdx.x, column = 8 * (blockIdx.y * kThreads + threadIdx.x);
  if (column >= out.columns) return;
  const Term* terms = all_terms + row * (per_token + 1);
  float totals[8] = {};
  // A few terms at a time, so that their loads overlap.
  constexpr int kTogether = 3;
  for (int first = 0; first <= per_token; first += kTogether) {
    float weights[kTogether] = {}, values[kTogether][8] = {};
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int index = first + i;
      const Term term = terms[min(index, per_token)];
      if (index > per_token || term.matrix < 0) continue;
      weights[i] = term.weight;
      LoadBf16x8(values[i], (index < per_token ? routed[row * per_token + index] : shared[row]) + column);
    }
#pragma unroll
    for (int i = 0; i < 8 * kTogether; ++i)
      totals[i % 8] = fmaf(weights[i / 8], values[i / 8][i % 8], totals[i % 8]);
  }
  StoreBf16x8(out[row] + column, totals);
}

void EnqueueSorted(const Experts& op, Stream& stream) {
  const int rows = op.in.rows, pairs = rows * op.per_token, matrices = op.up.shape.count,
            columns = op.out.columns;
  const int average = DivideUp(pairs, op.router.columns - 1);
  const bool streamed = op.phase == Phase::kDecode && average <= kStreamedTileTokens && matrices > 0 &&
                        op.up.shape.format.integer() && op.down.shape.format.integer();
  const int tile_tokens = streamed ? kStreamedTileTokens : TileTokens(op.phase, 2 * average, stream.gpu());
  const Sorting sorting = {stream.Scratch<Term>(pairs + rows),
                           stream.Counters(matrices + 1),
                           stream.Scratch<int>(int64_t{matrices} * rows),
                           stream.Scratch<ExpertTile>(pairs),
                           stream.Scratch<int>(1),
                           tile_tokens};
  stream.Launch(SortKernel, {dim3(DivideUp(rows, kThreads / kWarpSize)), kThreads, sizeof(SortMemory)}, op,
                sorting);

  const int width = RoutedWidth(op), shared_width = op.shared_up.shape.outputs();
  const Matrix<Bf16> hidden = ScratchRows(pairs, width, stream);
  const Matrix<Bf16> shared_hidden = ScratchRows(rows, shared_width, stream);
  const Matrix<Bf16> results = ScratchRows(pairs, width > 0 ? columns : 0, stream);
  const Matrix<Bf16> shared_results = ScratchRows(rows, shared_width > 0 ? columns : 0, stream);

  Routes routes = {sorting.tiles, sorting.tile_count, sorting.pairs, op.per_token,
                   min(pairs, matrices + pairs / tile_tokens)};
  const auto multiply = [&](const Product& dense, const Product& routed) {
    streamed ? EnqueueStreamedTiles(average, dense, routed, routes, stream)
             : EnqueueTiled(op.phase, tile_tokens, dense, routed, routes, stream);
  };
  multiply({PackedWeight(op.shared_up), op.in, Output(shared_hidden), UpOrder(op)},
           {PackedWeight(op.up), op.in, Output(hidden), UpOrder(op)});
  routes.pairs_per_input = 1;
  const auto down = [](const Weight& weight, Matrix<Bf16> in, Matrix<Bf16> out) {
    return Product{PackedWeight(weight), in, Output(out), SumOrder::Whole(in.columns / kStepColumns)};
  };
  multiply(down(op.shared_down, shared_hidden, shared_results), down(op.down, hidden, results));
  stream.Launch(CombineKernel, {dim3(rows, DivideUp(columns / 8, kThreads)), kThreads}, sorting.terms,
                op.per_token, results, shared_results, op.out);
}

}  // namespace

void Enqueue(const Experts& op, Stream& stream) {
  if (op.in.rows == 0) return;
  const bool few = op.phase == Phase::kDecode && op.in.rows <= kMaxStreamedRows;
  few ? EnqueueStreamed(op, stream) : EnqueueSorted(op, stream);
}

}  // namespace mekong::kernels::cuda
