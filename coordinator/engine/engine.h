// Serves tokenised requests on a group of workers: the scheduler, with a thread and a clock around it.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/engine/options.h"
#include "coordinator/engine/request.h"
#include "coordinator/engine/stats.h"
#include "coordinator/engine/worker_group.h"

namespace mekong::coordinator {

class EngineLoop;

// Steers a request from any thread, without blocking. A call takes effect a little later, and does nothing
// once the request or the engine has ended, or on an empty handle. Dropping a handle does not cancel.
class RequestHandle {
 public:
  RequestHandle() = default;

  void Cancel() const;
  // Ends a choice that has had a delta, with no `finish`. Called from the sink, no further delta comes for
  // it.
  void EndChoice(int choice) const;
  // At most two more steps' tokens come while paused, and the request gives way to any that needs its room.
  void SetPaused(bool paused) const;

 private:
  friend class Engine;

  std::weak_ptr<EngineLoop> loop_;
  uint64_t id_ = 0;
};

// Thread-safe.
class Engine {
 public:
  // `workers` outlives the engine, and is first used once it has told listener() of a group.
  Engine(const EngineOptions& options, WorkerGroup& workers);
  // Ends open requests with UNAVAILABLE. The listener must no longer be called.
  ~Engine();

  GroupListener& listener();

  // The sink is kept until its OnEnd has returned. It is never called if the request is refused:
  // INVALID_ARGUMENT for a prompt that is empty or can never fit, RESOURCE_EXHAUSTED for a full queue,
  // UNAVAILABLE before the first group, past the recovery timeout and while draining.
  absl::StatusOr<RequestHandle> Submit(EngineRequest request, std::shared_ptr<RequestSink> sink);

  EngineStats Stats() const;

  // Refuses new requests, and returns when the open ones have ended: with UNAVAILABLE, after `grace`.
  void Drain(absl::Duration grace);

 private:
  std::shared_ptr<EngineLoop> loop_;
};

}  // namespace mekong::coordinator
