#pragma once

#include <barrier>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "checkpoint/checkpoint.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/device.h"
#include "parallel/planner.h"
#include "worker/runner.h"

namespace mekong::worker {

// All ranks, each on a thread of this process, joined by the same collectives as workers are.
class Ranks {
 public:
  // `options` has the limits, and what else is not the default. Rank 0 runs on `first_device`, if given.
  Ranks(const checkpoint::Checkpoint& checkpoint, int count, const RunnerOptions& options,
        std::unique_ptr<kernels::Device> first_device = nullptr)
      : plan_(parallel::Plan(checkpoint.shape, count).value()),
        runners_(count),
        parts_(count),
        barrier_(count),
        pool_(count) {
    OnEach([&](int rank) {
      RunnerOptions own = options;
      own.checkpoint = checkpoint.location;
      own.shape = checkpoint.shape;
      own.plan = plan_;
      own.rank = own.local_rank = rank;
      own.local_ranks = count;
      runners_[rank] =
          (rank == 0 && first_device ? Runner::Load(own, std::move(first_device)) : Runner::Load(own))
              .value();
      CHECK_OK(runners_[rank]->Connect({.rank = rank,
                                        .ranks = count,
                                        .exchange = std::bind_front(&Ranks::Exchange, this, rank),
                                        .abandoned = [] { return false; }}));
    });
  }

  int pages_per_state() const { return plan_.pages_per_state(); }

  wire::StepResult Run(const wire::Step& step) {
    std::vector<std::optional<wire::StepResult>> results(runners_.size());
    OnEach([&](int rank) {
      CHECK_OK(runners_[rank]->Launch(step));
      while (!results[rank]) results[rank] = runners_[rank]->Poll().value();
    });
    wire::StepResult result = results.front().value_or(wire::StepResult());
    for (const wire::SlotOutput& output : result.outputs()) CHECK_EQ(output.error(), "");
    return result;
  }

 private:
  void OnEach(absl::FunctionRef<void(int)> job) {
    pool_.Run(runners_.size(), [&](int rank, int) { job(rank); });
  }

  absl::StatusOr<std::vector<std::string>> Exchange(int rank, std::string part) {
    parts_[rank] = std::move(part);
    barrier_.arrive_and_wait();
    std::vector<std::string> parts = parts_;
    barrier_.arrive_and_wait();
    return parts;
  }

  wire::ShardPlan plan_;
  std::vector<std::unique_ptr<Runner>> runners_;
  std::vector<std::string> parts_;
  std::barrier<> barrier_;
  kernels::cpu::ThreadPool pool_;
};

}  // namespace mekong::worker
