#include "worker/residual_stream.h"

#include <algorithm>
#include <utility>

namespace mekong::worker {

using kernels::Bf16;

ResidualStream::ResidualStream(kernels::Device& device, const Group& group, Arena& arena, int max_rows,
                               int width, float epsilon)
    : device_(device), group_(group), width_(width), epsilon_(epsilon) {
  const int64_t rows = kernels::RoundUp(max_rows, group.ranks);
  residual_ = arena.Rows<float>(max_rows, width);
  own_ = arena.Array<Bf16>(rows * width);
  shares_ = arena.Array<Bf16>(std::max<int64_t>(rows, group.ranks * kManyRows) * width,
                              kernels::Placement::kCollective);
  normed_ = arena.Array<Bf16>(rows * width);
  result_ = arena.Array<Bf16>(rows * width);
}

void ResidualStream::Restart(int rows) {
  rows_ = rows;
  empty_ = true;
}

Activations ResidualStream::Share() {
  whole_ = false;
  return View(Sliced() ? own_ : shares_ + int64_t{group_.rank} * rows_ * width_);
}

Activations ResidualStream::Whole() {
  whole_ = true;
  return View(own_);
}

kernels::AddNorm ResidualStream::Collect(const float* weight, Bf16* out) {
  // Sums `count` rows from `first` on, whose shares lie `stride` apart.
  const auto add = [&](Bf16* shares, int ranks, int64_t stride, int first, int count) {
    return kernels::AddNorm{.partial = View(shares).Rows(0, count),
                            .ranks = ranks,
                            .rank_stride = stride,
                            .residual = residual_.Rows(first, count),
                            .restart = std::exchange(empty_, false),
                            .weight = weight,
                            .epsilon = epsilon_,
                            .out = View(out).Rows(first, count)};
  };
  if (whole_) return add(own_, 1, 0, 0, rows_);
  if (Sliced()) {
    const int first = std::min(group_.rank * SliceRows(), rows_);
    const int64_t part = int64_t{SliceRows()} * width_;
    group_.AllToAll(own_, shares_, part);
    return add(shares_, group_.ranks, part, first, std::min(SliceRows(), rows_ - first));
  }
  const int64_t part = int64_t{rows_} * width_;
  group_.AllGather(shares_, part);
  return add(shares_, group_.ranks, part, 0, rows_);
}

Activations ResidualStream::AddAndNorm(const float* weight, Bf16* out) {
  device_.Run(Collect(weight, out));
  if (Sliced() && !whole_) group_.AllGather(out, int64_t{SliceRows()} * width_);
  return View(out);
}

void ResidualStream::NormAndRestart(Activations in, const float* weight, Activations out) {
  device_.Run(kernels::AddNorm{.partial = in,
                               .residual = residual_.Rows(0, in.rows),
                               .restart = true,
                               .weight = weight,
                               .epsilon = epsilon_,
                               .out = out});
  Restart(in.rows);
}

std::span<int32_t> ResidualStream::ExchangeBuffer() const {
  return {reinterpret_cast<int32_t*>(shares_),
          sizeof(Bf16) * group_.ranks * kManyRows * width_ / sizeof(int32_t)};
}

}  // namespace mekong::worker
