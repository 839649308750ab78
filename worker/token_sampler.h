// From hidden rows to tokens: the output head and sampling, with the vocabulary split over the ranks.
#pragma once

#include <cstdint>

#include "kernels/device.h"
#include "proto/model.pb.h"
#include "proto/step.pb.h"
#include "worker/residual_stream.h"
#include "worker/slots.h"

namespace mekong::worker {

class TokenSampler {
 public:
  // One call's work. Row i of it is described by draws()[i], and its result is choices()[i].
  struct Rows {
    Activations hidden;
    int count = hidden.rows;
    const int32_t* sources = nullptr;  // [count]: which rows of `hidden`; null for the first ones
    bool cutoffs = false;              // some row's parameters NeedsCutoff()
    int vocabulary = 0;                // only the ids below this count; 0 is all
  };

  TokenSampler(kernels::Device& device, const Group& group, Arena& arena, const kernels::Weight& head,
               const SlotTables& tables, const wire::ModelShape& shape, const wire::ShardPlan& plan,
               const wire::Limits& limits);

  int max_rows() const { return max_rows_; }
  kernels::Draw* draws() const { return draws_; }
  kernels::Matrix<uint32_t> masks() const { return masks_; }
  const kernels::Choice* choices() const { return choices_; }

  void Sample(const Rows& rows) const;

 private:
  // Logits take a megabyte a row, so many rows go a slab at a time.
  static constexpr int kSlabRows = 128;

  void SampleSlab(const Rows& rows, int first, int count) const;

  kernels::Device& device_;
  const Group& group_;
  kernels::Weight head_;
  int max_rows_;
  int widest_shard_ = 0;
  kernels::Draw* draws_;
  kernels::Matrix<uint32_t> masks_;
  kernels::Sampler sampler_;
  Activations picked_;
  kernels::Matrix<float> logits_;
  float* scores_;  // [ranks, rows, widest_shard_]
  float* cutoffs_;
  kernels::Shortlist* shortlists_;  // [ranks, rows]
  kernels::Choice* choices_;
};

}  // namespace mekong::worker
