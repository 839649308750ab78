#include "kernels/vision.h"

#include <cmath>

#include "kernels/cpu/run.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/vision.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE {
namespace {

void AddLayerNormRow(AddLayerNorm op, int row) {
  float* residual = op.residual[row];
  const int columns = op.residual.columns;
  Floats sum = Splat(0), squares = Splat(0);
  for (int i = 0; i < columns; i += kLanes) {
    const Floats x = Get(residual + i) + (Get(op.update[row] + i) + Get(op.update_bias + i));
    Put(x, residual + i);
    sum += x;
  }
  const Floats mean = Splat(hn::ReduceSum(kF32, sum) / columns);
  for (int i = 0; i < columns; i += kLanes) {
    const Floats x = Get(residual + i) - mean;
    squares = hn::MulAdd(x, x, squares);
  }
  const Floats scale = Splat(1 / std::sqrt(hn::ReduceSum(kF32, squares) / columns + op.epsilon));
  for (int i = 0; i < columns; i += kLanes) {
    Put(hn::MulAdd((Get(residual + i) - mean) * scale, Get(op.weight + i), Get(op.bias + i)),
        op.out[row] + i);
  }
}

HWY_INLINE Floats TanhGelu(Floats x) {
  return Gated(x, x * hn::MulAdd(x * x, Splat(kGeluCubic), Splat(kGeluLinear)));
}

HWY_INLINE Floats ErfGelu(Floats x) {
  float lanes[kLanes];
  Put(x, lanes);
  for (float& lane : lanes) lane *= 0.5f + 0.5f * std::erf(lane * kSqrtHalf);
  return Get(lanes);
}

void AddBiasRow(AddBias op, int row) {
  Bf16* values = op.values[row];
  for (int i = 0; i < op.values.columns; i += kLanes) {
    const Floats x = Get(values + i) + Get(op.bias + i);
    Put(op.gelu == Gelu::kTanh ? TanhGelu(x) : op.gelu == Gelu::kErf ? ErfGelu(x) : x, values + i);
  }
}

}  // namespace
}  // namespace mekong::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::kernels::cpu {

HWY_EXPORT(AddLayerNormRow);
HWY_EXPORT(AddBiasRow);

void Run(const AddLayerNorm& op, Context& context) {
  context.ForEachRow(op.out.rows, [&](int row) { HWY_DYNAMIC_DISPATCH(AddLayerNormRow)(op, row); });
}

void Run(const AddBias& op, Context& context) {
  context.ForEachRow(op.values.rows, [&](int row) { HWY_DYNAMIC_DISPATCH(AddBiasRow)(op, row); });
}

}  // namespace mekong::kernels::cpu
#endif
