// Which sequences wait, which run, and the slots and pages that those hold.
#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "coordinator/engine/options.h"
#include "coordinator/engine/prefix_cache.h"
#include "coordinator/engine/sequence.h"
#include "coordinator/engine/stats.h"

namespace mekong::coordinator {

// A sequence that a step being planned already computes must not be preempted in that step, so a plan first
// does all its Grow and Admit, which may preempt, and only then lists its work.
class Roster {
 public:
  using Queue = absl::btree_set<Sequence*, ByRank>;

  explicit Roster(const EngineOptions& options);

  // Sends every running sequence back to the queue, and starts again with an empty pool.
  void Reset(const wire::PoolSize& pool);

  void Enqueue(Sequence& sequence);
  void End(Sequence& sequence);
  void SetPaused(OpenRequest& request, bool paused);
  // While one is set, no other sequence is computed.
  void Isolate(Sequence* sequence) { isolated_ = sequence; }
  Sequence* isolated() const { return isolated_; }
  bool IsSidelined(const Sequence& sequence) const { return isolated_ != nullptr && &sequence != isolated_; }

  // Gives a running sequence pages for `tokens`, preempting the last in rank, which may be itself.
  void Grow(Sequence& sequence, int tokens);
  // Whether a slot is free, or could be taken for the sequence.
  bool HasSlotFor(const Sequence& sequence) const;
  // Gives a waiting sequence a slot and pages for all its tokens, if need be those of less urgent ones.
  // Nothing may have changed the cache since `match` was found.
  bool Admit(Sequence& sequence, PrefixCache::Match match);
  // Gives an unforked choice a slot next to `leader`, if there is room.
  bool Fork(Sequence& sequence, const Sequence& leader);
  // Pages for a snapshot, if running sequences can spare them.
  std::optional<Pages> AllocateSnapshot();

  // Enters the prompt pages that have been planned into the cache, with their snapshots by depth.
  void Publish(Sequence& sequence, std::span<std::pair<int, Pages>> snapshots);
  // Makes a fork read the pages that its leader has published.
  void ShareCached(Sequence& fork, const Sequence& leader);
  // Drops what an ended request added to the cache. Sequences that were reading it start again.
  void Forget(const OpenRequest& request);

  const Queue& waiting() const { return waiting_; }                   // but not paused
  const std::vector<Sequence*>& running() const { return running_; }  // by rank
  PrefixCache& cache() { return *cache_; }
  void FillStats(EngineStats& stats) const;
  void CheckInvariants() const;

 private:
  bool HasRoom(int pages) const;
  Sequence* IdleVictim() const;
  Sequence* VictimFor(const Sequence& sequence) const;
  void Seat(Sequence& sequence);
  void Unseat(Sequence& sequence);
  void Preempt(Sequence& sequence);
  void AddPages(Sequence& sequence, int tokens);

  const EngineOptions& options_;
  std::optional<PrefixCache> cache_;
  Queue waiting_;
  std::vector<Sequence*> running_;
  absl::btree_set<int> free_slots_;
  Sequence* isolated_ = nullptr;
  int running_requests_ = 0;
  int64_t preemptions_ = 0;
};

}  // namespace mekong::coordinator
