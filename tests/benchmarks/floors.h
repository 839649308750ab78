// What a pass over a model cannot avoid, counted from its shape and its stored tensors.
#pragma once

#include <optional>
#include <string_view>

#include "checkpoint/checkpoint.h"
#include "tests/benchmarks/limits.h"

namespace mekong::benchmarks {

class Floors {
 public:
  // `quantize` is as the server's flag.
  explicit Floors(const checkpoint::Checkpoint& checkpoint, std::string_view quantize = "");

  // Each sequence runs `rows_each` tokens from `position` on, and takes `draws_each` rows of logits. The GDN
  // recurrence's arithmetic is left out. Unless `experts_read` gives their share, rows are taken to choose
  // their experts independently.
  Work Pass(int sequences, int rows_each, int position, int draws_each,
            std::optional<double> experts_read = {}) const;

  // Of the language model, without its MTP head.
  double weight_bytes() const { return weight_bytes_; }

 private:
  // For one row: the matrices that every token meets, those of all experts, and the output head.
  Work common_, all_experts_, head_;
  double chosen_experts_ = 0;  // the part of them that a row meets
  double weight_bytes_ = 0;
  double kv_bytes_ = 0, flops_per_key_ = 0, state_bytes_ = 0;
};

}  // namespace mekong::benchmarks
