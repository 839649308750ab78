// The residual stream of a pass, and the reduction over ranks that feeds it.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/device.h"
#include "worker/arena.h"
#include "worker/group.h"

namespace mekong::worker {

using Activations = kernels::Matrix<kernels::Bf16>;

// Each block of the model writes an update, which the next block's norm adds in. Ranks exchange their shares
// unsummed, and one kernel adds them in rank order, so the bits do not depend on how they travelled.
class ResidualStream {
 public:
  ResidualStream(kernels::Device& device, const Group& group, Arena& arena, int max_rows, int width,
                 float epsilon);

  // Begins again from zero.
  void Restart(int rows);
  // Where this rank writes its share of the next update.
  Activations Share();
  // Or where it writes all of the first one, if every rank computes that.
  Activations Whole();

  // Adds the update, and returns the normed stream, which lasts until the next call.
  Activations AddAndNorm(const float* weight) { return AddAndNorm(weight, normed_); }
  // The same, together with a `reader` of Normed().
  template <class Out>
  void AddAndNorm(const float* weight, const kernels::LinearOf<Out>& reader) {
    if (!Sliced()) return device_.Run(kernels::Fused{Collect(weight, normed_), reader});
    AddAndNorm(weight);
    device_.Run(reader);
  }
  Activations Normed() const { return View(normed_); }
  // AddAndNorm for a pass's result, which lasts until the next result.
  Activations Finish(const float* weight) { return AddAndNorm(weight, result_); }
  Activations Result(int rows) const { return View(result_).Rows(0, rows); }
  // Norms rows that are no part of the stream. That takes the stream's memory, so it begins again from zero.
  void NormAndRestart(Activations in, const float* weight, Activations out);

  // The memory that reductions of few rows travel through.
  std::span<int32_t> ExchangeBuffer() const;

 private:
  // From this many rows on, each rank sums only a slice of them.
  static constexpr int kManyRows = 128;

  bool Sliced() const { return group_.ranks > 1 && rows_ >= kManyRows; }
  int SliceRows() const { return kernels::DivideUp(rows_, group_.ranks); }
  Activations View(kernels::Bf16* data) const { return {data, rows_, width_, width_}; }
  // Brings in the other ranks' shares, and returns the op that adds up this rank's rows of them.
  kernels::AddNorm Collect(const float* weight, kernels::Bf16* out);
  Activations AddAndNorm(const float* weight, kernels::Bf16* out);

  kernels::Device& device_;
  const Group& group_;
  int width_;
  float epsilon_;
  kernels::Matrix<float> residual_;  // when Sliced(), only this rank's slice is kept up
  kernels::Bf16* own_;               // an update that is not gathered
  kernels::Bf16* shares_;            // [ranks, rows or slice, width]
  kernels::Bf16* normed_;
  kernels::Bf16* result_;

  int rows_ = 0;
  bool empty_ = true;
  bool whole_ = false;
};

}  // namespace mekong::worker
