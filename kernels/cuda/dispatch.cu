#include "kernels/cuda/dispatch.h"

#include <variant>

#include "kernels/cuda/enqueue.h"
#include "kernels/cuda/ptx.h"

namespace mekong::kernels::cuda {
namespace {

constexpr int kThreads = 128;

template <class Item>
__global__ void __launch_bounds__(kThreads) ItemKernel(const __grid_constant__ Item op, int64_t items) {
  WaitForPreviousKernel();
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item < items) op(item);
}

template <ItemOp Item>
void EnqueueItems(const Item& op, Stream& stream) {
  const int64_t items = op.items();
  stream.Launch(ItemKernel<Item>, {dim3(DivideUp(items, kThreads)), kThreads}, op, items);
}

__global__ void Empty() {}

}  // namespace

void Dispatch(const Op& op, Stream& stream) {
  std::visit(
      [&]<class Chosen>(const Chosen& chosen) {
        if constexpr (ItemOp<Chosen>) {
          EnqueueItems(chosen, stream);
        } else {
          Enqueue(chosen, stream);
        }
      },
      op);
}

Kernel EmptyKernel() { return Empty; }

}  // namespace mekong::kernels::cuda
