#include "kernels/cpu/products.h"

#include <algorithm>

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

void MultiplyFloats(const Product& product, int panel, int first_row, Matrix<float> sums, Scratch& scratch) {
  const WeightShape& shape = product.weight.shape;
  const int rows = sums.rows;
  Bf16* widened = scratch.Take<Bf16>(kScaleBlock * kPanelWidth);
  const int slice_columns = SliceColumns(shape.format, rows);
  const std::byte* slice = PanelOf(product.weight, product.matrix, panel);
  for (int column = 0; column < shape.columns; column += slice_columns) {
    const int columns = std::min(slice_columns, shape.columns - column);
    const int64_t bytes = PanelBytes(shape.format, columns);
    Upcoming next = {slice + std::max(bytes, kLeastLookAhead), bytes};
    PanelProduct step = {.panel = reinterpret_cast<const Bf16*>(slice), .accumulate = column > 0};
    if (shape.format == kFp8Format) {
      // Widening takes about as long as multiplying by two rows.
      const auto* block = reinterpret_cast<const Fp8Block*>(slice);
      WidenPanel(*block, widened, next.Part(0, 2, rows + 2));
      next = next.Part(2, rows, rows + 2);
      step.panel = widened;
      step.scales = block->scales;
    }
    for (int row = 0; row < rows; row += kRowsPerGroup) {
      const int count = std::min(kRowsPerGroup, rows - row);
      step.in = product.in.Rows(first_row + row, count).Columns(column, columns);
      step.sums = sums.Rows(row, count);
      step.upcoming = next.Part(row, count, rows);
      MultiplyPanel(step);
      if (column + columns == shape.columns) Finish(product, panel, first_row + row, step.sums);
    }
    slice += bytes;
  }
}

void MultiplyBlock(const Product& product, Phase phase, Matrix<const RoundedSlice> rounded, int panel,
                   int first_row, int rows, Scratch& scratch) {
  const WeightShape& shape = product.weight.shape;
  const Matrix<float> sums = scratch.Take<float>(rows, kPanelWidth);
  if (shape.columns == 0) {
    std::fill_n(sums.data, rows * kPanelWidth, 0.0f);
    Finish(product, panel, first_row, sums);
  } else if (shape.format.integer()) {
    MultiplyIntegers(
        {phase, shape.format, shape.columns, rounded.Columns(first_row, rows),
         PanelOf(product.weight, product.matrix, panel), sums.data},
        [&](int first, int count) { Finish(product, panel, first_row + first, sums.Rows(first, count)); });
  } else {
    MultiplyFloats(product, panel, first_row, sums, scratch);
  }
}

}  // namespace
}  // namespace mekong::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::kernels::cpu {
namespace {

HWY_EXPORT(MultiplyBlock);

// A thread keeps a block of rows in its caches, and streams panel after panel past it.
int BlockRows(const WeightShape& shape) {
  constexpr int kMostRows = 256, kFewestRows = 64, kRoundedBytes = 640 << 10;
  if (!shape.format.integer() || shape.columns == 0) return kMostRows;
  const int row_bytes = DivideUp(shape.columns, kSliceColumns) * sizeof(RoundedSlice);
  return std::clamp(kRoundedBytes / row_bytes, kFewestRows, kMostRows);
}

// Rounds the inputs of the products whose weights are integers. Returns them for each product.
std::span<const Matrix<RoundedSlice>> RoundInputs(std::span<const Product> products, Phase phase,
                                                  Context& context) {
  constexpr int kSlicesPerTask = 32;
  const std::span rounded(context.shared().Take<Matrix<RoundedSlice>>(products.size()), products.size());
  const std::span ends(context.shared().Take<int>(products.size()),
                       products.size());  // in rows of all products
  int rows = 0, slices = 0;
  for (size_t i = 0; i < products.size(); ++i) {
    const Matrix<const Bf16> in = products[i].in;
    rounded[i] = {};
    if (products[i].weight.shape.format.integer()) {
      rounded[i] = context.shared().Take<RoundedSlice>(DivideUp(in.columns, kSliceColumns), in.rows);
    }
    ends[i] = rows += rounded[i].columns;
    slices += rounded[i].rows * rounded[i].columns;
  }
  const int tasks = std::min(DivideUp(slices, kSlicesPerTask), rows);
  context.ParallelFor(tasks, [&](int64_t task, Scratch&) {
    for (int row = rows * task / tasks; row < rows * (task + 1) / tasks; ++row) {
      const size_t i = std::ranges::upper_bound(ends, row) - ends.begin();
      const int own = row - ends[i] + rounded[i].columns;
      RoundRows(products[i].in.Rows(own, 1), products[i].weight.shape.format, phase,
                rounded[i].Columns(own, 1));
    }
  });
  return rounded;
}

// A product's tasks, block by block and within that panel by panel.
struct Tasks {
  int64_t end;  // counted over all products
  int rows;
  int blocks;
  int first_panel;
  int panels;
};

}  // namespace

void Multiply(std::span<const Product> products, Phase phase, Context& context) {
  const std::span<const Matrix<RoundedSlice>> rounded = RoundInputs(products, phase, context);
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
    all[i] = {total, rows, blocks, first_panel, panels};
  }

  context.ParallelFor(total, [&](int64_t task, Scratch& scratch) {
    const auto tasks = std::ranges::upper_bound(all, task, {}, &Tasks::end);
    const int index = task - tasks->end + tasks->blocks * tasks->panels, block = index / tasks->panels;
    const int first = tasks->rows * block / tasks->blocks, end = tasks->rows * (block + 1) / tasks->blocks;
    const size_t i = tasks - all.begin();
    HWY_DYNAMIC_DISPATCH(MultiplyBlock)(products[i], phase, rounded[i],
                                        tasks->first_panel + index % tasks->panels, first, end - first,
                                        scratch);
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
