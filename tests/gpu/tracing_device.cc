#include "tests/gpu/tracing_device.h"

#include <algorithm>
#include <random>
#include <ranges>
#include <set>

#include "absl/strings/str_format.h"
#include "checkpoint/weight_bytes.h"

namespace mekong::benchmarks {
namespace {

using namespace kernels;

// Each layer starts at another row of the table, up to this one.
constexpr int kShifts = 61;

bool IsFp8(const Weight& weight) { return weight.shape.format == kFp8Format; }
double MatrixBytes(const Weight& weight) {
  WeightShape one = weight.shape;
  one.count = 1;
  return checkpoint::DenseBytes(one);
}

// For one row, counted as if in bf16.
double Flops(const Weight& weight, Phase phase) {
  return (IsFp8(weight) && phase == Phase::kPrefill ? 1.0 : 2.0) * weight.shape.rows * weight.shape.columns;
}

std::string DescribeMixer(const char* name, const Batch& batch, const HeadMap& heads, int size) {
  return absl::StrFormat(R"("op": "%s", "rows": %d, "heads": %d, "shared_heads": %d, "size": %d)", name,
                         batch.rows, heads.heads, heads.shared_heads, size);
}

}  // namespace

void TracingDevice::RouteAtRandom(int max_rows, int experts, int per_token) {
  choices_.assign(max_rows + kShifts, std::vector<int>(per_token));
  const int64_t bytes = sizeof(float) * choices_.size() * (experts + 1);
  host_logits_ = Allocate(bytes, Placement::kHost).value();
  logits_ = Allocate(bytes, Placement::kDevice).value();
  auto* row = reinterpret_cast<float*>(host_logits_.get());
  std::minstd_rand random;
  for (std::vector<int>& chosen : choices_) {
    std::ranges::sample(std::views::iota(0, experts), chosen.begin(), per_token, random);
    for (const int expert : chosen) row[expert] = 1;
    row += experts + 1;
  }
  Copy(logits_.get(), host_logits_.get(), bytes);
}

Trace TracingDevice::Follow(int context, absl::FunctionRef<void()> work) {
  Trace trace;
  trace_ = &trace;
  context_ = context;
  first_choice_ = 0;
  work();
  // The run that is timed next makes the same choices.
  first_choice_ = 0;
  trace_ = nullptr;
  return trace;
}

void TracingDevice::Run(const Op& op) {
  Op routed = op;
  if (auto* experts = std::get_if<Experts>(&routed); experts != nullptr && experts->router.data != nullptr) {
    Matrix<const float>& router = experts->router;
    const auto* table = reinterpret_cast<const float*>(logits_.get());
    if (router.data < table || router.data >= table + kShifts * router.columns) {
      first_choice_ = (first_choice_ + 1) % kShifts;
      router.data = table + first_choice_ * router.columns;
      router.stride = router.columns;
    }
  }
  if (trace_ != nullptr) std::visit([&](const auto& chosen) { Note(chosen); }, routed);
  device_->Run(routed);
}

void TracingDevice::Note(const Op& op, const std::string& description, double bytes, double flops) {
  if (bytes == 0) return;
  OpGroup& group = (*trace_)[description];
  group.ops.push_back(op);
  group.floor_seconds += std::max(bytes / peaks_.bytes, flops / peaks_.flops);
}

void TracingDevice::Note(const AddNorm& op) {
  Note(op, absl::StrFormat(R"("op": "AddNorm", "rows": %d, "columns": %d)", op.out.rows, op.out.columns),
       (2.0 * op.ranks + 10) * op.out.rows * op.out.columns, 0);
}

void TracingDevice::Note(const Attention& op) {
  if (op.out.data == nullptr) return;
  const int size = op.cache.layout.head_size;
  const double keys = context_ + op.batch.longest, mean_keys = context_ + (op.batch.longest + 1) / 2.0;
  Note(op, DescribeMixer("Attention", op.batch, op.heads, size),
       4 * keys * op.batch.sequences * op.heads.shared_heads * size,
       4 * mean_keys * op.batch.rows * op.heads.heads * size);
}

// The state is read once; writing it back can be put off.
void TracingDevice::Note(const GatedDelta& op) {
  Note(op, DescribeMixer("GatedDelta", op.batch, op.heads, kGdnHeadSize),
       2.0 * op.batch.rows * (op.in.columns + op.out.columns) +
           1.0 * op.batch.sequences * op.heads.heads * kStateBlockBytes,
       0);
}

template <class Out>
void TracingDevice::Note(const LinearOf<Out>& op) {
  const WeightShape& shape = op.weight.shape;
  if (shape.rows == 0) return;
  const double used = 1.0 * op.out.columns / shape.outputs();
  Note(op,
       absl::StrFormat(R"("op": "Linear", "rows": %d, "outputs": %.0f, "columns": %d, "fp8": %v)", op.in.rows,
                       used * shape.rows, shape.columns, IsFp8(op.weight)),
       used * MatrixBytes(op.weight), used * op.in.rows * Flops(op.weight, op.phase));
}

void TracingDevice::Note(const Experts& op) {
  std::set<int> read;
  int pairs = 0;
  for (int row = 0; row < op.in.rows; ++row) {
    for (const int expert : choices_[first_choice_ + row]) {
      if (expert >= op.first_expert && expert < op.first_expert + op.up.shape.count)
        read.insert(expert), ++pairs;
    }
  }
  // A SwiGLU's second product is half as large as its first.
  Note(
      op,
      absl::StrFormat(
          R"("op": "Experts", "rows": %d, "held": %d, "experts": %d, "per_token": %d, "width": %d, "columns": %d, "fp8": %v)",
          op.in.rows, op.up.shape.count, op.router.columns - 1, op.per_token, op.up.shape.outputs(),
          op.in.columns, IsFp8(op.up)),
      1.5 * (read.size() * MatrixBytes(op.up) + MatrixBytes(op.shared_up)),
      1.5 * (pairs * Flops(op.up, op.phase) + op.in.rows * Flops(op.shared_up, op.phase)));
}

}  // namespace mekong::benchmarks
