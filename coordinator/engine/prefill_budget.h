// How much prompt a step can carry without holding up the streams that decode in it.
#pragma once

#include <algorithm>

#include "absl/time/time.h"
#include "coordinator/engine/page_pool.h"

namespace mekong::coordinator {

// The work of chunks is counted in prompt tokens at the start of a sequence. The vision tower has a budget of
// its own, counted as TowerPlan does.
class PrefillBudget {
 public:
  PrefillBudget(absl::Duration max_stall, double least_work)
      : target_seconds_(0.9 * absl::ToDoubleSeconds(max_stall)), least_work_(least_work) {}

  // Attention makes a token dearer the later it comes, and the decode kernels are slower on many rows.
  static double RowWork(int position, bool replay) { return (1 + position / 16384.0) * (replay ? 2 : 1); }

  double work() const { return work_; }

  // A pass has a fixed cost too, so scaling up from a quick one never overshoots, and scaling down from a
  // slow one converges. Streams that take longer than the stall for a token can wait that long again.
  void Observe(double work, double seconds, double decode_seconds) {
    if (work <= 0 || seconds <= 0) return;
    const double target = std::max(target_seconds_, decode_seconds), fitting = work * target / seconds;
    work_ = std::max(least_work_, seconds > target ? fitting : std::max(work_, fitting));
  }

 private:
  const double target_seconds_;
  const double least_work_;
  double work_ = kPageTokens;
};

}  // namespace mekong::coordinator
