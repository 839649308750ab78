#include "kernels/vision.h"

#include "kernels/cuda/bias.h"
#include "kernels/cuda/enqueue.h"
#include "kernels/cuda/tiles.h"

namespace mekong::kernels::cuda {
namespace {

constexpr int kBiasThreads = 256;

struct WarpSums {
  float values[kWarpSize], squares[kWarpSize];
};

// A block for each row, and a thread for each piece of it.
__global__ void __launch_bounds__(kMaxLayerNormColumns / kPiece) AddLayerNormKernel(AddLayerNorm op) {
  const int row = blockIdx.x, columns = op.out.columns;
  const bool spare = threadIdx.x * kPiece >= columns;
  const int column = spare ? 0 : threadIdx.x * kPiece;
  float update_bias[kPiece], weight[kPiece], bias[kPiece], update[kPiece], x[kPiece] = {};
  WaitForPreviousKernel();
  LoadFloats(update_bias, op.update_bias + column);
  LoadFloats(weight, op.weight + column);
  LoadFloats(bias, op.bias + column);

  float sum = 0, squares = 0;
  if (!spare) {
    float* residual = op.residual[row] + column;
    LoadFloats(x, residual);
    LoadBf16x8(update, op.update[row] + column);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) sum += x[i] += update[i] + update_bias[i];
    Store(residual, float4{x[0], x[1], x[2], x[3]});
    Store(residual + 4, float4{x[4], x[5], x[6], x[7]});
  }
  const float mean = BlockSum(sum, Shared<WarpSums>().values) / columns;
#pragma unroll
  for (const float value : x) squares = fmaf(value - mean, value - mean, squares);
  const float scale =
      rsqrtf(BlockSum(spare ? 0 : squares, Shared<WarpSums>().squares) / columns + op.epsilon);
#pragma unroll
  for (int i = 0; i < kPiece; ++i) x[i] = fmaf((x[i] - mean) * scale, weight[i], bias[i]);
  if (!spare) StoreGlobal(op.out[row] + column, PackPiece(x));
}

template <Gelu kGelu>
__global__ void __launch_bounds__(kBiasThreads) AddBiasKernel(AddBias op) {
  WaitForPreviousKernel();
  const unsigned pieces = op.values.columns / kPiece, item = blockIdx.x * kBiasThreads + threadIdx.x;
  const int row = item / pieces, column = item % pieces * kPiece;
  if (row >= op.values.rows) return;
  Bf16* piece = op.values[row] + column;
  StoreGlobal(piece, Biased<kGelu>(Load<uint4>(piece), op.bias + column));
}

}  // namespace

void Enqueue(const AddLayerNorm& op, Stream& stream) {
  const int threads = RoundUp(op.out.columns / kPiece, kWarpSize);
  stream.Launch(AddLayerNormKernel, {dim3(op.out.rows), threads, sizeof(WarpSums)}, op);
}

void Enqueue(const AddBias& op, Stream& stream) {
  const int blocks = DivideUp(op.values.rows * (op.values.columns / kPiece), kBiasThreads);
  stream.Launch(op.gelu == Gelu::kTanh  ? AddBiasKernel<Gelu::kTanh>
                : op.gelu == Gelu::kErf ? AddBiasKernel<Gelu::kErf>
                                        : AddBiasKernel<Gelu::kNone>,
                {dim3(blocks), kBiasThreads}, op);
}

}  // namespace mekong::kernels::cuda
