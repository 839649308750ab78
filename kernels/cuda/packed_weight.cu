// Rows into a packed weight, and out of one.
#include "kernels/cuda/packed_weight.h"

#include "kernels/cuda/enqueue.h"
#include "kernels/cuda/product.h"
#include "kernels/embed.h"

namespace mekong::kernels::cuda {
namespace {

constexpr int kThreads = 128;

// A warp for each row, which it reads straight from the host.
__global__ void PackKernel(PackedWeight weight, int outputs, int bytes, WeightRows from) {
  WaitForPreviousKernel();
  const int index = blockIdx.x * (kThreads / kWarpSize) + Warp();
  if (index >= from.rows) return;
  const int logical = from.first_row + index;
  const int row = logical < outputs ? weight.RowOf(logical) : weight.RowOf(logical - outputs) + 8;
  const int strip = row / kStripRows, g = row % 8, half = row / 8 % 2;

  const std::byte* values = static_cast<const std::byte*>(from.values) + int64_t{index} * bytes;
  for (int byte = 16 * Lane(); byte < bytes; byte += 16 * kWarpSize) {
    const auto chunk = Load<uint4>(values + byte);
    if (weight.format.integer()) {
      std::byte* step = weight.Values(from.matrix, strip) + byte / kStepColumns * weight.step_bytes;
      PackCodes(weight.format.codes, chunk, step, 4 * g + Lane() % 4, half);
    } else {
      Store(weight.RowByte(from.matrix, row, byte), chunk);
    }
  }
  for (int word = Lane(); word < weight.row_words; word += kWarpSize) {
    const int i = word % weight.block_words;
    weight.Scales(from.matrix, strip)[word * kStripRows + 2 * g + half] =
        PackScaleWord(weight.format.scaling, from.scales + index * weight.row_words + word - i, i);
  }
}

// 16 columns of a row, as the products see them.
template <Codes kCodes>
__device__ void DecodeRow(const PackedWeight& table, int row, int column, uint32_t (&pairs)[8]) {
  const int strip = row / kStripRows, step = column / kStepColumns;
  const int piece = row % 8 * 4 + column % kStepColumns / 16;
  WeightStep<kCodes> codes;
  codes.Read(table.Values(0, strip) + step * table.step_bytes, piece);
  const ScaleReader reader(table.format.scaling, piece);
  BlockScales scales;
  const uint32_t* block = table.Scales(0, strip, step / 2);
  scales.Follow<kCodes>(reader, block, 0);
  if (step % 2 == 1) scales.Follow<kCodes>(reader, block, 1);
  const auto operand = codes.Decode(scales, 0);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t (&a)[4] = operand.a[i / 2];
    pairs[i] =
        MultiplyBf16(row / 8 % 2 ? a[i % 2 * 2 + 1] : a[i % 2 * 2], PackBf16(kIntegerGain, kIntegerGain));
  }
}

__global__ void EmbedKernel(Embed op, PackedWeight table) {
  WaitForPreviousKernel();
  const int row = op.tokens[blockIdx.x] - op.first_token;
  const bool held = row >= 0 && row < op.table.shape.rows;
  for (int column = 16 * threadIdx.x; column < op.out.columns; column += 16 * kThreads) {
    uint4 low = {}, high = {};
    if (held && table.format.integer()) {
      uint32_t pairs[8];
      VisitIntegerCodes(table.format.codes,
                        [&](auto codes) { DecodeRow<codes.value>(table, row, column, pairs); });
      low = {pairs[0], pairs[1], pairs[2], pairs[3]};
      high = {pairs[4], pairs[5], pairs[6], pairs[7]};
    } else if (held) {
      const std::byte* from = table.RowByte(0, row, sizeof(Bf16) * column);
      low = Load<uint4>(from);
      high = Load<uint4>(from + sizeof(uint4));
    }
    Store(op.out[blockIdx.x] + column, low);
    Store(op.out[blockIdx.x] + column + 8, high);
  }
}

}  // namespace

void EnqueuePack(const Weight& weight, const WeightRows& rows, Stream& stream) {
  stream.Launch(PackKernel, {dim3(DivideUp(rows.rows, kThreads / kWarpSize)), kThreads}, PackedWeight(weight),
                weight.shape.outputs(), UnpackedRowBytes(weight.shape), rows);
}

void Enqueue(const Embed& op, Stream& stream) {
  stream.Launch(EmbedKernel, {dim3(op.out.rows), kThreads}, op, PackedWeight(op.table));
}

}  // namespace mekong::kernels::cuda
