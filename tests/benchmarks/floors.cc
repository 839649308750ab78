#include "tests/benchmarks/floors.h"

#include <algorithm>
#include <cmath>

#include "absl/log/check.h"
#include "checkpoint/quantize.h"
#include "checkpoint/weight_bytes.h"
#include "parallel/planner.h"

namespace mekong::benchmarks {
namespace {

using checkpoint::Parameter;

// Adds the bytes of `part` and its arithmetic, so many times each.
void Add(const Work& part, double reads, double uses, Work& sum) {
  sum.bytes += reads * part.bytes;
  sum.flops += uses * part.flops;
  sum.int8_ops += uses * part.int8_ops;
}

// Of multiplying one row by a parameter. Its bytes are the file's or those in memory, whichever are fewer.
Work OneRow(const checkpoint::Declaration& declaration, const checkpoint::StoredTensors& stored) {
  Work work;
  for (const auto& [shape, slices] : checkpoint::PiecesOf(declaration, stored)) {
    double in_file = 0;
    for (const checkpoint::Slice& slice : slices) {
      const checkpoint::StoredTensor& tensor = stored.at(slice.tensor);
      in_file += 1.0 * tensor.bytes * slice.rows.count / tensor.rows();
    }
    work.bytes += std::min<double>(in_file, checkpoint::DenseBytes(shape));
    (shape.format.integer() ? work.int8_ops : work.flops) += 2.0 * shape.count * shape.rows * shape.columns;
  }
  return work;
}

}  // namespace

Floors::Floors(const checkpoint::Checkpoint& checkpoint, std::string_view quantize) {
  wire::ModelShape shape = checkpoint.shape;
  absl::StatusOr<checkpoint::StoredTensors> stored = checkpoint::OpenTensors(checkpoint.location);
  QCHECK_OK(stored);
  QCHECK_OK(checkpoint::Quantize(shape, quantize, *stored));
  shape.clear_mtp();
  shape.clear_vision();
  const wire::Shard whole = parallel::Plan(shape, 1)->ranks(0);
  for (const checkpoint::Declaration& declaration : checkpoint::DeclareParameters(shape, whole, *stored)) {
    if (declaration.IsVector()) continue;
    const Work work = OneRow(declaration, *stored);
    weight_bytes_ += work.bytes;
    const Parameter parameter = declaration.parameter;
    if (parameter == Parameter::kEmbedding || parameter == Parameter::kOutputHead) {
      head_ = work;  // a head of its own follows the embedding
    } else {
      const bool expert = parameter == Parameter::kExpertsUp || parameter == Parameter::kExpertsDown;
      Add(work, 1, 1, expert ? all_experts_ : common_);
    }
  }
  chosen_experts_ = 1.0 * shape.experts().per_token() / std::max(shape.experts().count(), 1);

  const auto& attention = shape.attention();
  const double attention_layers = std::ranges::count(shape.layers(), wire::ModelShape::ATTENTION);
  kv_bytes_ = attention_layers * 4 * attention.kv_heads() * attention.head_size();
  flops_per_key_ = attention_layers * 4 * attention.query_heads() * attention.head_size();
  state_bytes_ = (shape.layers_size() - attention_layers) * shape.gated_delta().value_heads() *
                 kernels::kStateBlockBytes;
}

Work Floors::Pass(int sequences, int rows_each, int position, int draws_each,
                  std::optional<double> experts_read) const {
  const double rows = sequences * rows_each;
  Work work{.bytes = sequences * (state_bytes_ + kv_bytes_ * position),
            .flops = rows * flops_per_key_ * (position + (rows_each + 1) / 2.0),
            .tokens = sequences * rows_each};
  Add(common_, 1, rows, work);
  Add(all_experts_, experts_read.value_or(1 - std::pow(1 - chosen_experts_, rows)), rows * chosen_experts_,
      work);
  Add(head_, 1, sequences * draws_each, work);
  return work;
}

}  // namespace mekong::benchmarks
