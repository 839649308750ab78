// Linear layers whose type says how the ranks divide them.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <ranges>
#include <vector>

#include "worker/pass.h"
#include "worker/weight_loader.h"

namespace mekong::worker {

// Split by outputs: each rank computes its own from the whole input, and nothing is exchanged.
class ColumnParallelLinear {
 public:
  ColumnParallelLinear(WeightLoader& loader, std::initializer_list<checkpoint::Parameter> parameters,
                       int layer)
      : weights_(loader.Stacked(parameters, layer)) {
    for (const kernels::Weight& weight : weights_) outputs_ += weight.shape.outputs();
  }

  int outputs() const { return outputs_; }

  // Its input is the residual stream, once that is updated and normed by `norm`.
  Activations operator()(const Pass& pass, const float* norm, int first_needed = 0) const {
    const Activations out = pass.Projected(outputs_);
    // Of several weights the last is the narrowest, which the norm can best take along.
    int column = outputs_;
    for (const kernels::Weight& weight : weights_ | std::views::reverse) {
      column -= weight.shape.outputs();
      const kernels::Linear part{pass.batch.phase, pass.stream.Normed(), weight,
                                 out.Columns(column, weight.shape.outputs()),
                                 std::max(first_needed - column, 0)};
      &weight == &weights_.back() ? pass.stream.AddAndNorm(norm, part) : pass.device.Run(part);
    }
    return out;
  }

 private:
  std::vector<kernels::Weight> weights_;  // more than one only if their formats differ
  int outputs_ = 0;
};

// Attention's projections as one product, split by query head. A rank has its queries, their gates, and each
// KV head that they read, so a KV head is repeated on the ranks that share it.
class QKVParallelLinear : public ColumnParallelLinear {
 public:
  QKVParallelLinear(WeightLoader& loader, int layer)
      : ColumnParallelLinear(loader, {checkpoint::Parameter::kQkv}, layer) {}
};

// Split by inputs: each rank's product is its share of an update to the residual stream.
class RowParallelLinear {
 public:
  RowParallelLinear(WeightLoader& loader, checkpoint::Parameter parameter, int layer)
      : weight_(loader.Matrix(parameter, layer)) {}

  int inputs() const { return weight_.shape.columns; }

  void operator()(const Pass& pass, Activations in) const { pass.Multiply(in, weight_, pass.stream.Share()); }

 private:
  kernels::Weight weight_;
};

}  // namespace mekong::worker
