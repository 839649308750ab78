#include "kernels/cpu/products.h"

#include <algorithm>
#include <atomic>
#include <memory>

#include "kernels/cpu/integer_product.h"
#include "kernels/cpu/packed_weight.h"
#include "kernels/cpu/panel.h"
#include "kernels/cpu/rounded_rows.h"
#include "kernels/cpu/run.h"
#include "kernels/linear.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/products.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "kernels/cpu/vectors-inl.h"

#ifndef MEKONG_KERNELS_CPU_PRODUCTS_CC_TYPES
#define MEKONG_KERNELS_CPU_PRODUCTS_CC_TYPES
namespace mekong::kernels::cpu {
namespace {

// Some rows of a product. A thread keeps them in its caches, and streams panel after panel past them.
struct Block {
  Product product;  // of these rows alone
  Phase phase;
  Matrix<const RoundedSlice> rounded;  // the input, if the weights are integers
  Stream stream;
};

}  // namespace
}  // namespace mekong::kernels::cpu
#endif

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE {
namespace {

// Rows whose results are stored together, while the next ones' products hide the cache misses.
constexpr int kRowsPerGroup = 4 * kTileRows;

// Bytes: enough to cover memory's latency, and within the first-level cache.
constexpr int64_t kLeastLookAhead = 20 << 10;

// A panel is taken in slices of so many columns: each is multiplied by all rows while the next is fetched.
int SliceColumns(WeightFormat format, int rows) {
  if (format == kFp8Format) return kScaleBlock;
  return rows <= kRowsPerGroup ? 128 : 2048;
}

template <class Out>
HWY_INLINE void Finish(Matrix<float> sums, bool swiglu, Matrix<Out> out) {
  for (int row = 0; swiglu && row < out.rows; ++row) {
    HWY_UNROLL(2) for (int i = 0; i < kPanelWidth / 2; i += kLanes) {
      Put(Silu(Get(sums[row] + i)) * Get(sums[row] + kPanelWidth / 2 + i), sums[row] + i);
    }
  }
  const int whole = out.columns / kLanes * kLanes;
  for (int row = 0; row < out.rows; ++row) Convert(sums[row], whole, out[row]);
  for (int row = 0; whole < out.columns && row < out.rows; ++row) {
    Out last[kLanes];
    Put(Get(sums[row] + whole), last);
    std::copy_n(last, out.columns - whole, out[row] + whole);
  }
}

void Finish(const Product& product, int panel, int first_row, Matrix<float> sums) {
  const int width = OutputsPerPanel(product.weight.shape), first = panel * width;
  std::visit(
      [&](auto out) HWY_ATTR {
        Finish(sums, product.weight.shape.swiglu,
               out.Rows(first_row, sums.rows).Columns(first, std::min(width, out.columns - first)));
      },
      product.out);
}

// Few rows are stored all at once, with no work left to hide the cache misses.
void FetchOutputs(const Product& product, int panel) {
  const int width = OutputsPerPanel(product.weight.shape);
  std::visit(
      [&](auto out) {
        for (int row = 0; row < out.rows; ++row) {
          for (int i = 0; i < width; i += kCacheLine / sizeof(*out.data))
            __builtin_prefetch(out[row] + panel * width + i, 1);
        }
      },
      product.out);
}

void MultiplyFloats(const Block& block, int panel, Matrix<float> sums, Scratch& scratch) {
  const Product& product = block.product;
  const WeightShape& shape = product.weight.shape;
  const int rows = sums.rows;
  Bf16* widened = scratch.Take<Bf16>(kScaleBlock * kPanelWidth);
  const int slice_columns = SliceColumns(shape.format, rows);
  const std::byte* slice = PanelOf(product.weight, product.matrix, panel);
  for (int column = 0; column < shape.columns; column += slice_columns) {
    const int columns = std::min(slice_columns, shape.columns - column);
    const int64_t bytes = PanelBytes(shape.format, columns);
    Upcoming next = {block.stream.Ahead(slice, std::max(bytes, kLeastLookAhead)), bytes};
    PanelProduct step = {.panel = reinterpret_cast<const Bf16*>(slice), .accumulate = column > 0};
    if (shape.format == kFp8Format) {
      // Widening takes about as long as multiplying by two rows.
      const auto* codes = reinterpret_cast<const Fp8Block*>(slice);
      WidenPanel(*codes, widened, next.Part(0, 2, rows + 2));
      next = next.Part(2, rows, rows + 2);
      step.panel = widened;
      step.scales = codes->scales;
    }
    for (int row = 0; row < rows; row += kRowsPerGroup) {
      const int count = std::min(kRowsPerGroup, rows - row);
      step.in = product.in.Rows(row, count).Columns(column, columns);
      step.sums = sums.Rows(row, count);
      step.upcoming = next.Part(row, count, rows);
      MultiplyPanel(step);
      if (column + columns == shape.columns) Finish(product, panel, row, step.sums);
    }
    slice += bytes;
  }
}

void MultiplyBlock(const Block& block, int panel, Scratch& scratch) {
  const Product& product = block.product;
  const WeightShape& shape = product.weight.shape;
  const Matrix<float> sums = scratch.Take<float>(product.in.rows, kPanelWidth);
  if (sums.rows <= kRowsPerGroup) FetchOutputs(product, panel);
  if (shape.columns == 0) {
    std::fill_n(sums.data, sums.rows * kPanelWidth, 0.0f);
    Finish(product, panel, 0, sums);
  } else if (shape.format.integer()) {
    MultiplyIntegers({block.phase, shape.format, shape.columns, block.rounded,
                      PanelOf(product.weight, product.matrix, panel), block.stream, sums.data},
                     [&](int first, int count) { Finish(product, panel, first, sums.Rows(first, count)); });
  } else {
    MultiplyFloats(block, panel, sums, scratch);
  }
}

}  // namespace
}  // namespace mekong::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::kernels::cpu {
namespace {

HWY_EXPORT(MultiplyBlock);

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
  void Run(std::span<const Tasks> all, Phase phase, uint64_t loop, int64_t task, Scratch& scratch) {
    if (loop != loop_ || task < first_task_ || task >= end_task_) Enter(all, phase, loop, task);
    HWY_DYNAMIC_DISPATCH(MultiplyBlock)(block_, first_panel_ + task - first_task_, scratch);
  }

 private:
  void Enter(std::span<const Tasks> all, Phase phase, uint64_t loop, int64_t task) {
    const auto tasks = std::ranges::upper_bound(all, task, {}, &Tasks::end);
    const int index = task - tasks->end + tasks->blocks * tasks->panels, block = index / tasks->panels;
    loop_ = loop;
    first_task_ = task - index % tasks->panels;
    end_task_ = first_task_ + tasks->panels;
    first_panel_ = tasks->first_panel;
    const Tasks& next = block + 1 < tasks->blocks || tasks + 1 == all.end() ? tasks[0] : tasks[1];
    block_ = {
        .product = tasks->product, .phase = phase, .stream = {tasks->Panel(tasks->panels), next.Panel(0)}};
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
        RoundRow(row(i), in.columns, format, block_.phase, rounded.Columns(i, 1));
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

void Multiply(std::span<const Product> products, Phase phase, Context& context) {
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
  context.ParallelFor(total, [all, phase, loop = ++loops](int64_t task, Scratch& scratch) {
    thread_local ThreadsBlock block;
    block.Run(all, phase, loop, task, scratch);
  });
}

void Run(const Linear& op, Context& context) {
  Multiply({{{op.in, op.weight, 0, op.out, op.first_needed}}}, op.phase, context);
}

void Run(const LinearToFloat& op, Context& context) {
  Multiply({{{op.in, op.weight, 0, op.out, op.first_needed}}}, op.phase, context);
}

}  // namespace mekong::kernels::cpu
#endif
