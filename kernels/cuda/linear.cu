#include "kernels/linear.h"

#include "kernels/cuda/enqueue.h"
#include "kernels/cuda/streamed_product.h"
#include "kernels/cuda/tiled_product.h"

namespace mekong::kernels::cuda {
namespace {

constexpr int kMaxStreamedRows = 16;

// The groups' sums pass through scratch memory, for this many rows at a time.
constexpr int kGroupedRows = 512;
constexpr int kJoinThreads = 256;

// Up to 8 rows, the registers allow 28 warps on a multiprocessor in bf16, and otherwise 20.
template <Codes kCodes, int kTiles>
__global__ void __maxnreg__(kTiles > 1               ? 128
                            : kCodes == Codes::kBf16 ? 72
                                                     : 96)
    StreamedKernel(PackedWeight weight, SumOrder order, Matrix<const Bf16> in, Output out) {
  StreamStrip<kCodes, kTiles>({weight, 0, static_cast<int>(blockIdx.x)}, order, in, out,
                              Shared<SliceSums<kTiles>>());
}

template <int kTiles>
void EnqueueStreamed(const Product& product, Stream& stream) {
  const auto& [weight, in, out, order] = product;
  const int strips = DivideUp(out.columns, weight.StripOutputs());
  auto kernel = StreamedKernel<Codes::kBf16, kTiles>;
  VisitCodes<true>(weight.format.codes, [&](auto codes) { kernel = StreamedKernel<codes.value, kTiles>; });
  stream.Launch(kernel, {dim3(strips), order.slices * kWarpSize, sizeof(SliceSums<kTiles>)}, weight, order,
                in, out);
}

// `sums` is [groups * rows, the weight's rows].
__global__ void JoinGroupsKernel(Matrix<const float> sums, int groups, PackedWeight weight, Output out) {
  WaitForPreviousKernel();
  const int row = blockIdx.y, column = blockIdx.x * kJoinThreads + threadIdx.x;
  if (column >= out.columns) return;
  const auto join = [&](int weight_row) {
    float parts[kMaxGroups], total = 0;
#pragma unroll
    for (int i = 0; i < kMaxGroups; ++i) parts[i] = i < groups ? sums[i * gridDim.y + row][weight_row] : 0;
#pragma unroll
    for (const float part : parts) total += part;
    return total;
  };
  const int first = weight.RowOf(column);
  out.Write(row, column, weight.swiglu ? Swiglu(join(first), join(first + 8)) : join(first));
}

void EnqueueDense(Phase phase, const Product& product, Stream& stream) {
  EnqueueTiled(phase, TileTokens(phase, product.in.rows, stream.gpu()), product, {}, {}, stream);
}

template <class Out>
void EnqueueLinear(const LinearOf<Out>& op, Stream& stream) {
  if (op.in.rows == 0) return;
  const PackedWeight weight(op.weight);
  if (op.phase == Phase::kPrefill) {
    return EnqueueDense(op.phase, {weight, op.in, Output(op.out), SumOrder::Whole(weight.steps)}, stream);
  }
  const Product product = {weight, op.in, Output(op.out), DecodeOrder(weight)};
  if (op.in.rows <= kMaxStreamedRows / 2) return EnqueueStreamed<1>(product, stream);
  if (op.in.rows <= kMaxStreamedRows) return EnqueueStreamed<2>(product, stream);

  // Asked for whatever the weight, since a smaller one may have more groups.
  float* scratch =
      stream.Scratch<float>(int64_t{min(op.in.rows, kGroupedRows)} * 2 * kEnoughTiles * kTileRows);
  const int groups = product.order.Groups();
  if (groups == 1) return EnqueueDense(op.phase, product, stream);
  const int columns = DivideUp(op.out.columns, weight.TileOutputs()) * kTileRows;
  for (int first = 0; first < op.in.rows; first += kGroupedRows) {
    const int rows = min(kGroupedRows, op.in.rows - first);
    const Matrix<float> sums = {scratch, groups * rows, columns, columns};
    EnqueueDense(op.phase, {weight, op.in.Rows(first, rows), Output(sums), product.order}, stream);
    stream.Launch(JoinGroupsKernel, {dim3(DivideUp(op.out.columns, kJoinThreads), rows), kJoinThreads}, sums,
                  groups, weight, Output(op.out.Rows(first, rows)));
  }
}

}  // namespace

void Enqueue(const Linear& op, Stream& stream) { EnqueueLinear(op, stream); }
void Enqueue(const LinearToFloat& op, Stream& stream) { EnqueueLinear(op, stream); }

void Enqueue(const Fused<Linear, AddBias>& op, Stream& stream) {
  const auto& [linear, bias] = op;
  if (linear.phase == Phase::kDecode || linear.in.rows == 0 || bias.gelu == Gelu::kErf) {
    Enqueue(linear, stream);
    return Enqueue(bias, stream);
  }
  const PackedWeight weight(linear.weight);
  Output out(linear.out);
  out.gelu = bias.gelu == Gelu::kTanh;
  out.bias = bias.bias;
  EnqueueDense(linear.phase, {weight, linear.in, out, SumOrder::Whole(weight.steps)}, stream);
}

}  // namespace mekong::kernels::cuda
