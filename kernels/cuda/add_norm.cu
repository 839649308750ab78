#include "kernels/add_norm.h"

#include "kernels/cuda/enqueue.h"
#include "kernels/cuda/warp.h"
#include "kernels/linear.h"

namespace mekong::kernels::cuda {
namespace {

constexpr int kMaxThreads = 1024;

// Adds 8 columns of one row to the residual, and returns them.
__device__ void Add(const AddNorm& op, int row, int column, float (&sums)[8]) {
  auto* residual = reinterpret_cast<float4*>(op.residual[row] + column);
  const float4 low = op.restart ? float4{} : residual[0], high = op.restart ? float4{} : residual[1];
  sums[0] = low.x, sums[1] = low.y, sums[2] = low.z, sums[3] = low.w;
  sums[4] = high.x, sums[5] = high.y, sums[6] = high.z, sums[7] = high.w;
#pragma unroll 4
  for (int rank = 0; rank < op.ranks; ++rank) {
    float partial[8];
    LoadBf16x8(partial, op.partial[row] + rank * op.rank_stride + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += partial[i];
  }
  residual[0] = {sums[0], sums[1], sums[2], sums[3]};
  residual[1] = {sums[4], sums[5], sums[6], sums[7]};
}

// A block for each row. Shared memory holds a float for each warp, and then one for each column: first its
// weight, and then that times its sum. Each thread reads only what it put there.
__global__ void __launch_bounds__(kMaxThreads) AddNormKernel(AddNorm op) {
  float* const warp_sums = &Shared<float>();
  float* const weighted = warp_sums + kWarpSize;
  const int row = blockIdx.x, columns = op.out.columns, stride = 8 * blockDim.x;
  for (int column = 8 * threadIdx.x; column < columns; column += stride) {
    CopyAsync(weighted + column, op.weight + column);
    CopyAsync(weighted + column + 4, op.weight + column + 4);
  }
  CommitCopies();
  WaitForPreviousKernel();
  WaitForCopies<0>();

  float squares = 0;
  for (int column = 8 * threadIdx.x; column < columns; column += stride) {
    float sums[8];
    Add(op, row, column, sums);
#pragma unroll
    for (int i = 0; i < 8; ++i) squares = fmaf(sums[i], sums[i], squares);
    auto* own = reinterpret_cast<float4*>(weighted + column);
    const float4 low = own[0], high = own[1];
    own[0] = {low.x * sums[0], low.y * sums[1], low.z * sums[2], low.w * sums[3]};
    own[1] = {high.x * sums[4], high.y * sums[5], high.z * sums[6], high.w * sums[7]};
  }

  const float scale = rsqrtf(BlockSum(squares, warp_sums) / columns + op.epsilon);
  for (int column = 8 * threadIdx.x; column < columns; column += stride) {
    const auto low = Load<float4>(weighted + column), high = Load<float4>(weighted + column + 4);
    StoreBf16x8(op.out[row] + column, {low.x * scale, low.y * scale, low.z * scale, low.w * scale,
                                       high.x * scale, high.y * scale, high.z * scale, high.w * scale});
  }
}

}  // namespace

void Enqueue(const AddNorm& op, Stream& stream) {
  const int threads = min(kMaxThreads, RoundUp(op.out.columns / 8, kWarpSize));
  stream.Launch(AddNormKernel, {dim3(op.out.rows), threads, sizeof(float) * (kWarpSize + op.out.columns)},
                op);
}

void Enqueue(const Fused<AddNorm, Linear>& op, Stream& stream) {
  Enqueue(op.first, stream);
  Enqueue(op.second, stream);
}

void Enqueue(const Fused<AddNorm, LinearToFloat>& op, Stream& stream) {
  Enqueue(op.first, stream);
  Enqueue(op.second, stream);
}

}  // namespace mekong::kernels::cuda
