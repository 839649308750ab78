#include "kernels/cpu/products.h"

#include <algorithm>
#include <atomic>
#include <memory>

#include "kernels/cpu/block_product.h"
#include "kernels/cpu/packed_weight.h"
#include "kernels/cpu/rounded_rows.h"
#include "kernels/cpu/run.h"
#include "kernels/linear.h"

namespace mekong::kernels::cpu {
namespace {

// As many as stay in the second-level cache, but enough to pay for reading the weights again.
int BlockRows(const WeightShape& shape) {
  constexpr int kMostRows = 256, kFewestRows = 64, kRoundedBytes = 640 << 10;
  if (!shape.format.integer() || shape.columns == 0) return kMostRows;
  const int row_bytes = DivideUp(shape.columns, kSliceColumns) * sizeof(RoundedSlice);
  return std::clamp(kRoundedBytes / row_bytes, kFewestRows, kMostRows);
}

// A product's tasks, block by block and within that panel by panel.
struct Tasks {
  int64_t end;  // counted over all products
  int rows;
  int blocks;
  int first_panel;
  int panels;
  Product product;

  const std::byte* Panel(int index) const {
    return PanelOf(product.weight, product.matrix, first_panel + index);
  }
};

// The block that a thread is at. Each thread gathers and rounds the input for itself, since to pass it from
// core to core takes longer.
class ThreadsBlock {
 public:
  // Multiplies the task's panel.
  void Run(std::span<const Tasks> all, uint64_t loop, int64_t task, Scratch& scratch) {
    if (loop != loop_ || task < first_task_ || task >= end_task_) Enter(all, loop, task);
    MultiplyBlock(block_, first_panel_ + task - first_task_, scratch);
  }

 private:
  void Enter(std::span<const Tasks> all, uint64_t loop, int64_t task) {
    const auto tasks = std::ranges::upper_bound(all, task, {}, &Tasks::end);
    const int index = task - tasks->end + tasks->blocks * tasks->panels, block = index / tasks->panels;
    loop_ = loop;
    first_task_ = task - index % tasks->panels;
    end_task_ = first_task_ + tasks->panels;
    first_panel_ = tasks->first_panel;
    const Tasks& next = block + 1 < tasks->blocks || tasks + 1 == all.end() ? tasks[0] : tasks[1];
    block_ = {.product = tasks->product, .stream = {tasks->Panel(tasks->panels), next.Panel(0)}};
    const int first = tasks->rows * block / tasks->blocks, end = tasks->rows * (block + 1) / tasks->blocks;
    TakeRows(first, end - first);
  }

  void TakeRows(int first, int count) {
    Product& product = block_.product;
    const Matrix<const Bf16> in = product.in;
    const auto row = [&](int i) { return in[product.rows != nullptr ? product.rows[first + i] : first + i]; };
    std::visit([&](auto& out) { out = out.Rows(first, count); }, product.out);
    inputs_.Reset();
    if (const WeightFormat format = product.weight.shape.format; format.integer()) {
      const auto rounded = inputs_.Take<RoundedSlice>(DivideUp(in.columns, kSliceColumns), count);
      for (int i = 0; i < count; ++i)
        RoundRow(row(i), in.columns, format, RoundingFor(format, product.logits), rounded.Columns(i, 1));
      block_.rounded = rounded;
      product.in = {.rows = count};
    } else if (product.rows != nullptr) {
      const auto gathered = inputs_.Take<Bf16>(count, in.columns);
      for (int i = 0; i < count; ++i) std::copy_n(row(i), in.columns, gathered[i]);
      product.in = gathered;
    } else {
      product.in = in.Rows(first, count);
    }
  }

  Scratch inputs_;
  Block block_;
  uint64_t loop_ = 0;
  int64_t first_task_ = 0;
  int64_t end_task_ = 0;
  int first_panel_ = 0;
};

}  // namespace

void Multiply(std::span<const Product> products, Context& context) {
  const std::span<Tasks> all(context.shared().Take<Tasks>(products.size()), products.size());
  int64_t total = 0;
  for (size_t i = 0; i < products.size(); ++i) {
    const auto [rows, outputs] =
        std::visit([](auto out) { return std::pair(out.rows, out.columns); }, products[i].out);
    const int blocks = DivideUp(rows, BlockRows(products[i].weight.shape));
    const int width = OutputsPerPanel(products[i].weight.shape);
    const int first_panel = std::min(products[i].first_needed, outputs) / width;
    const int panels = DivideUp(outputs, width) - first_panel;
    total += int64_t{blocks} * panels;
    std::construct_at(&all[i], total, rows, blocks, first_panel, panels, products[i]);
  }

  static std::atomic<uint64_t> loops = 0;
  context.ParallelFor(total, [all, loop = ++loops](int64_t task, Scratch& scratch) {
    thread_local ThreadsBlock block;
    block.Run(all, loop, task, scratch);
  });
}

void Run(const Linear& op, Context& context) {
  Multiply({{{op.in, op.weight, 0, op.out, op.first_needed}}}, context);
}

void Run(const LinearToFloat& op, Context& context) {
  Multiply({{{op.in, op.weight, 0, op.out, op.first_needed, nullptr, /*logits=*/true}}}, context);
}

}  // namespace mekong::kernels::cpu
