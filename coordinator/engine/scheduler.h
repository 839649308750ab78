// Requests and step results in, steps and tokens out. It has no device, thread or clock.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/engine/draft_policy.h"
#include "coordinator/engine/embedding_cache.h"
#include "coordinator/engine/options.h"
#include "coordinator/engine/prefill_budget.h"
#include "coordinator/engine/request.h"
#include "coordinator/engine/roster.h"
#include "coordinator/engine/stats.h"
#include "coordinator/engine/step_builder.h"

namespace mekong::coordinator {

// The longest sequence that the pool holds, with room for the drafts of the steps in flight.
int PoolTokens(const EngineOptions& options, int device_pages);
// INVALID_ARGUMENT unless the request could run if it had the whole pool.
absl::Status CheckFits(const EngineRequest& request, const EngineOptions& options, int device_pages);

// Sinks are called from within these methods, and must not call back into them.
class Scheduler {
 public:
  explicit Scheduler(EngineOptions options);

  // `request` has passed CheckFits. Ids are positive and rise; an unknown one is ignored.
  void Add(uint64_t id, EngineRequest request, std::shared_ptr<RequestSink> sink);
  void Abort(uint64_t id, const absl::Status& status);
  void AbortAll(const absl::Status& status);
  void EndChoice(uint64_t id, int choice);
  void SetPaused(uint64_t id, bool paused, absl::Time now);

  void OnGroupFormed(const wire::PoolSize& pool);
  void OnGroupLost(absl::Time now);

  // Nothing if two steps are in flight, or there is no work or no group.
  std::optional<wire::Step> NextStep();
  void OnStepResult(const wire::StepResult& result);

  // Ends the requests whose time is up, which next happens at NextExpiry.
  void Expire(absl::Time now);
  absl::Time NextExpiry() const;

  EngineStats Stats() const;
  // For tests: dies unless every slot and page is accounted for.
  void CheckInvariants() const { roster_.CheckInvariants(); }

 private:
  struct StepInFlight : StepRecord {
    uint64_t id;
    // Requests that ended while this was the newest step, and that tasks may still point into.
    std::vector<std::unique_ptr<OpenRequest>> ended;
  };

  OpenRequest* Lookup(uint64_t id) const;
  std::vector<uint64_t> OpenIds() const;
  void FitToPool(OpenRequest& request);
  int ChooseDrafts(int batch);
  Sequence* NextSuspect();
  absl::Time NextEviction() const;

  void Complete(const Task& task, const wire::SlotOutput* output);
  void Start(Sequence& sequence);
  void Deliver(Sequence& sequence, const wire::SlotOutput& output);
  void EndSequence(Sequence& sequence);
  void End(OpenRequest& request, const absl::Status& status, bool forget = false);

  const EngineOptions options_;
  Roster roster_;
  EmbeddingCache embeddings_;
  PrefillBudget prefill_budget_;
  PrefillBudget tower_budget_;
  DraftDepth draft_depth_;
  DraftVocabulary draft_vocabulary_;

  absl::btree_map<uint64_t, std::unique_ptr<OpenRequest>> requests_;
  absl::btree_set<std::pair<absl::Time, uint64_t>> deadlines_;
  absl::btree_set<std::pair<absl::Time, uint64_t>> pauses_;  // by when they began
  std::deque<StepInFlight> in_flight_;
  absl::btree_set<Sequence*, ByRank> suspects_;

  std::optional<int> device_pages_;  // unset while there is no group
  absl::Time give_up_at_ = absl::InfiniteFuture();
  bool lost_ = false;
  EngineStats stats_;

  // Scratch, kept so that a token costs no allocation.
  std::vector<const wire::SlotOutput*> outputs_by_slot_;
  std::vector<const wire::TokenLogprob*> logprobs_;
};

}  // namespace mekong::coordinator
