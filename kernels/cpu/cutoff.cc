#include "kernels/cutoff.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "kernels/cpu/run.h"

namespace mekong::kernels::cpu {
namespace {

// The Row of kernels/cutoff.h. Its scores are cut into pieces for the threads.
class GatheredRow {
 public:
  GatheredRow(const FindCutoff& op, int row, Context& context) : context_(context) {
    constexpr int kPieceColumns = 16384;
    for (int rank = 0; rank < op.ranks; ++rank) {
      for (int first = 0; first < op.scores.columns; first += kPieceColumns) {
        pieces_.emplace_back(op.scores[row] + rank * op.rank_stride + first,
                             std::min(kPieceColumns, op.scores.columns - first));
      }
    }
  }

  float Max() const {
    std::vector<float> peaks(pieces_.size());
    context_.ParallelFor(pieces_.size(), [&](int i, Scratch&) { peaks[i] = std::ranges::max(pieces_[i]); });
    return peaks.empty() ? -INFINITY : std::ranges::max(peaks);
  }

  template <class Count>
  void Tally(Count count) {
    std::vector<Histogram> parts(pieces_.size());
    context_.ParallelFor(pieces_.size(), [&](int i, Scratch&) {
      uint64_t* bins = parts[i].data();
      for (const float score : pieces_[i])
        count(score, [&](int bin, uint64_t weight) { bins[bin] += weight; });
    });
    bins_.fill(0);
    for (const Histogram& part : parts) {
      for (int bin = 0; bin < kDepthDigits; ++bin) bins_[bin] += part[bin];
    }
  }

  template <class Look>
  Crossing Inspect(Look look) const {
    return look(bins_.data());
  }

 private:
  using Histogram = std::array<uint64_t, kDepthDigits>;

  Context& context_;
  std::vector<std::span<const float>> pieces_;
  Histogram bins_;
};

}  // namespace

void Run(const FindCutoff& op, Context& context) {
  for (int row = 0; row < op.scores.rows; ++row) {
    GatheredRow scores(op, row, context);
    op.cutoffs[row] = Cutoff(op.sampler.params[op.sampler.draws[row].slot], scores);
  }
}

}  // namespace mekong::kernels::cpu
