#include "kernels/add_norm.h"

#include <algorithm>

#include "absl/log/check.h"
#include "kernels/cpu/run.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/add_norm.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE {
namespace {

void AddNormRow(const AddNorm& op, int row) {
  float* residual = op.residual[row];
  const int columns = op.residual.columns;
  if (row == 0) PrefetchBytes(op.weight, columns * sizeof(float));
  if (op.restart) std::fill_n(residual, columns, 0.0f);
  for (int rank = 0; rank < op.ranks; ++rank) {
    const Bf16* partial = op.partial[row] + rank * op.rank_stride;
    for (int i = 0; i < columns; i += kLanes) Put(Get(residual + i) + Get(partial + i), residual + i);
  }
  RmsNorm(residual, columns, op.weight, op.epsilon, op.out[row]);
}

}  // namespace
}  // namespace mekong::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::kernels::cpu {

HWY_EXPORT(AddNormRow);

void Run(const AddNorm& op, Context& context) {
  CHECK_EQ(op.residual.columns % 16, 0);
  context.ForEachRow(op.residual.rows, [&](int row) { HWY_DYNAMIC_DISPATCH(AddNormRow)(op, row); });
}

}  // namespace mekong::kernels::cpu
#endif
