// The residual stream's sum and norm: alone, or as the prologue of a decode product.
//
// A norm moves few bytes, so memory would idle while it runs. It therefore lets the next kernel start at
// once, and load its weights meanwhile.
#include "kernels/add_norm.h"

#include "kernels/cuda/enqueue.h"
#include "kernels/cuda/streamed_product.h"
#include "kernels/linear.h"

namespace mekong::kernels::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kRunColumns = 8 * kWarpSize;  // what a warp takes at a time

// Each row's blocks read the weight again, so several rows are fused only with a narrow one, such as a
// router.
constexpr int kNarrowStrips = 40;
constexpr int kMaxFusedRows = 8;

// One row, by one block. Its bits do not depend on the number of warps.
class RowNorm {
 public:
  // Of shared memory: a float for each column, first its weight and then that times its sum, and one for each
  // run.
  static size_t Bytes(const AddNorm& op) {
    return sizeof(float) * (op.out.columns + DivideUp(op.out.columns, kRunColumns));
  }

  // Reads only weights.
  __device__ RowNorm(const AddNorm& op, int row, float* shared)
      : op_(op), row_(row), weighted_(shared), squares_(shared + op.out.columns) {
    ForOwnColumns([&](int column) {
      CopyAsync(weighted_ + column, op.weight + column);
      CopyAsync(weighted_ + column + 4, op.weight + column + 4);
    });
    CommitCopies();
  }

  // Calls visit(first of 8 columns). A thread has the same ones every time.
  template <class Visit>
  __device__ __forceinline__ void ForOwnColumns(Visit visit) const {
#pragma unroll 1
    for (int column = 8 * threadIdx.x; column < op_.out.columns; column += 8 * blockDim.x) visit(column);
  }

  // Gives 8 columns of the new residual, and stores them if told to `keep` them.
  __device__ void Add(int column, bool keep, float (&sums)[8]) const {
    auto* residual = reinterpret_cast<float4*>(op_.residual[row_] + column);
    const float4 low = op_.restart ? float4{} : residual[0], high = op_.restart ? float4{} : residual[1];
    sums[0] = low.x, sums[1] = low.y, sums[2] = low.z, sums[3] = low.w;
    sums[4] = high.x, sums[5] = high.y, sums[6] = high.z, sums[7] = high.w;
#pragma unroll 4
    for (int rank = 0; rank < op_.ranks; ++rank) {
      float partial[8];
      LoadBf16x8(partial, op_.partial[row_] + rank * op_.rank_stride + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += partial[i];
    }
    if (!keep) return;
    residual[0] = {sums[0], sums[1], sums[2], sums[3]};
    residual[1] = {sums[4], sums[5], sums[6], sums[7]};
  }

  // Ends with a barrier, after which the block needs the op's inputs no more.
  __device__ void Sum(bool keep) const {
    WaitForCopies<0>();
#pragma unroll 1
    for (int run = Warp(); run * kRunColumns < op_.out.columns; run += blockDim.x / kWarpSize) {
      float sums[8] = {}, squares = 0;
      if (const int column = run * kRunColumns + 8 * Lane(); column < op_.out.columns) {
        Add(column, keep, sums);
        auto* own = reinterpret_cast<float4*>(weighted_ + column);
        const float4 low = own[0], high = own[1];
        own[0] = {low.x * sums[0], low.y * sums[1], low.z * sums[2], low.w * sums[3]};
        own[1] = {high.x * sums[4], high.y * sums[5], high.z * sums[6], high.w * sums[7]};
      }
#pragma unroll
      for (const float sum : sums) squares = fmaf(sum, sum, squares);
      squares = WarpSum(squares);
      if (Lane() == 0) squares_[run] = squares;
    }
    __syncthreads();
  }

  __device__ void Write(Bf16* out) const {
    float squares = 0;
#pragma unroll 1
    for (int run = Lane(); run * kRunColumns < op_.out.columns; run += kWarpSize) squares += squares_[run];
    const float scale = rsqrtf(WarpSum(squares) / op_.out.columns + op_.epsilon);
    ForOwnColumns([&](int column) {
      const auto low = Load<float4>(weighted_ + column), high = Load<float4>(weighted_ + column + 4);
      StoreBf16x8(out + column, {low.x * scale, low.y * scale, low.z * scale, low.w * scale, high.x * scale,
                                 high.y * scale, high.z * scale, high.w * scale});
    });
  }

 private:
  const AddNorm& op_;
  int row_;
  float* weighted_;
  float* squares_;
};

// A block for each row.
__global__ void __launch_bounds__(kMaxThreads) AddNormKernel(const __grid_constant__ AddNorm op) {
  LetNextKernelStart();
  const RowNorm norm(op, blockIdx.x, &Shared<float>());
  WaitForPreviousKernel();
  norm.Sum(/*keep=*/true);
  norm.Write(op.out[blockIdx.x]);
}

// The normed row follows it, and then the RowNorm's memory.
struct FusedMemory {
  SliceSums<1> slices;
  int last;
};

// The grid is strips by rows. Every block norms its row for itself while its first weights are on their way,
// and the last to have read the residual updates it. `arrivals` has a counter for each row.
template <Codes kCodes>
__global__ void __maxnreg__(kCodes == Codes::kBf16 ? 80 : 96)
    NormAndStreamKernel(const __grid_constant__ AddNorm op, PackedWeight weight, SumOrder order, Output out,
                        unsigned* arrivals, bool opens_early) {
  if (opens_early) LetNextKernelStart();
  auto& memory = Shared<FusedMemory>();
  const int row = blockIdx.y, columns = op.out.columns;
  auto* normed = reinterpret_cast<Bf16*>(&memory + 1);
  const RowNorm norm(op, row, reinterpret_cast<float*>(normed + columns));

  const Strip strip = {weight, 0, static_cast<int>(blockIdx.x)};
  unsigned arrival = 0;
  StreamOwnSlice<kCodes, 1>(strip, order, Warp(), {normed, 1, columns, columns}, memory.slices, [&] {
    WaitForPreviousKernel();
    norm.Sum(/*keep=*/false);
    // No fence is needed: the block's loads have returned, and it has written nothing that others read.
    if (threadIdx.x == 0) arrival = atomicInc(arrivals + row, gridDim.x - 1);
    norm.Write(normed);
    __syncthreads();
  });
  if (threadIdx.x == 0) memory.last = arrival + 1 == gridDim.x;
  __syncthreads();
  if (Warp() == 0) {
    WriteSums(JoinSlices<1>(memory.slices, order, 0), strip.index, weight.swiglu, out,
              [&](int token) { return token == 0 ? row : -1; });
  }

  if (!memory.last) return;
  norm.ForOwnColumns([&](int column) {
    float sums[8];
    norm.Add(column, /*keep=*/true, sums);
    Store(op.out[row] + column, Load<uint4>(normed + column));
  });
}

template <class Out>
void EnqueueFused(const AddNorm& norm, const LinearOf<Out>& linear, Stream& stream) {
  // Asked for whatever the op, since a smaller one may be fused.
  auto* const arrivals = reinterpret_cast<unsigned*>(stream.Counters(kMaxFusedRows));
  const PackedWeight weight(linear.weight);
  const int rows = norm.out.rows, strips = DivideUp(linear.out.columns, weight.StripOutputs());
  const size_t shared_bytes = sizeof(FusedMemory) + sizeof(Bf16) * norm.out.columns + RowNorm::Bytes(norm);
  const bool narrow = strips <= kNarrowStrips;
  if (linear.phase == Phase::kPrefill || rows > (narrow ? kMaxFusedRows : 1) || strips == 0 ||
      weight.format.integer() || shared_bytes > kPortableSharedBytes) {
    Enqueue(norm, stream);
    return Enqueue(linear, stream);
  }
  const SumOrder order = DecodeOrder(weight);
  stream.Launch(
      weight.format == kFp8Format ? NormAndStreamKernel<Codes::kFp8> : NormAndStreamKernel<Codes::kBf16>,
      {dim3(strips, rows), order.slices * kWarpSize, shared_bytes, narrow}, norm, weight, order,
      Output(linear.out), arrivals, narrow);
}

}  // namespace

void Enqueue(const AddNorm& op, Stream& stream) {
  const int threads = min(kMaxThreads, RoundUp(op.out.columns / 8, kWarpSize));
  stream.Launch(AddNormKernel, {dim3(op.out.rows), threads, RowNorm::Bytes(op), /*opens_early=*/true}, op);
}

void Enqueue(const Fused<AddNorm, Linear>& op, Stream& stream) { EnqueueFused(op.first, op.second, stream); }
void Enqueue(const Fused<AddNorm, LinearToFloat>& op, Stream& stream) {
  EnqueueFused(op.first, op.second, stream);
}

}  // namespace mekong::kernels::cuda
