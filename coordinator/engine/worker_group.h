// The ranks, as the engine sees them: one thing that runs steps, and that may be lost and form again.
#pragma once

#include "absl/status/status.h"
#include "proto/step.pb.h"

namespace mekong::coordinator {

// Calls may come from any thread, but not two at once, in the order Formed, Result..., Lost, Formed... They
// only queue the news: they neither block nor call the group.
class GroupListener {
 public:
  virtual ~GroupListener() = default;

  // Every rank is connected, with empty slots and pages. `epoch` differs from that of all earlier groups.
  virtual void OnGroupFormed(int epoch, const wire::PoolSize& pool) = 0;
  // In the order of the steps.
  virtual void OnStepResult(wire::StepResult result) = 0;
  // No result follows for the steps in flight.
  virtual void OnGroupLost(const absl::Status& cause) = 0;
};

class WorkerGroup {
 public:
  virtual ~WorkerGroup() = default;

  // Queues a step for every rank without blocking. Drops it unless `epoch` is that of the living group,
  // since the engine may not have heard of a loss yet.
  virtual void Send(int epoch, wire::Step step) = 0;
};

}  // namespace mekong::coordinator
