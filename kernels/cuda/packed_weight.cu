// Rows into a packed weight, and out of one.
#include "kernels/cuda/packed_weight.h"

#include "kernels/cuda/enqueue.h"
#include "kernels/cuda/warp.h"
#include "kernels/embed.h"

namespace mekong::kernels::cuda {
namespace {

constexpr int kThreads = 128;

// A warp for each row, which it reads straight from the host.
__global__ void PackKernel(PackedWeight weight, int outputs, WeightRows from) {
  WaitForPreviousKernel();
  const int index = blockIdx.x * (kThreads / kWarpSize) + Warp();
  if (index >= from.rows) return;
  const int logical = from.first_row + index;
  const int row = logical < outputs ? weight.RowOf(logical) : weight.RowOf(logical - outputs) + 8;

  const int bytes = weight.Panels() * kPanelRowBytes, blocks = weight.ScaleBlocks();
  const std::byte* values = static_cast<const std::byte*>(from.values) + int64_t{index} * bytes;
  for (int byte = 16 * Lane(); byte < bytes; byte += 16 * kWarpSize) {
    Store(weight.Values(from.matrix, row, byte), Load<uint4>(values + byte));
  }
  for (int block = Lane(); block < blocks; block += kWarpSize) {
    *weight.Scale(from.matrix, row, block) = BitCast<float>(from.scales[index * blocks + block]);
  }
}

__global__ void EmbedKernel(Embed op, PackedWeight table) {
  WaitForPreviousKernel();
  const int row = op.tokens[blockIdx.x] - op.first_token;
  const bool held = row >= 0 && row < op.table.shape.rows;
  for (int column = 8 * threadIdx.x; column < op.out.columns; column += 8 * kThreads) {
    Store(op.out[blockIdx.x] + column,
          held ? Load<uint4>(table.Values(0, row, sizeof(Bf16) * column)) : uint4{});
  }
}

}  // namespace

void EnqueuePack(const Weight& weight, const WeightRows& rows, Stream& stream) {
  stream.Launch(PackKernel, {dim3(DivideUp(rows.rows, kThreads / kWarpSize)), kThreads}, PackedWeight(weight),
                weight.shape.outputs(), rows);
}

void Enqueue(const Embed& op, Stream& stream) {
  stream.Launch(EmbedKernel, {dim3(op.out.rows), kThreads}, op, PackedWeight(op.table));
}

}  // namespace mekong::kernels::cuda
