// The pool of pages, and the prompts that it remembers in whatever room the running sequences leave.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "coordinator/engine/page_pool.h"
#include "coordinator/engine/prompt_media.h"
#include "coordinator/engine/snapshot_plan.h"
#include "proto/step.pb.h"

namespace mekong::coordinator {

// A prompt, as the cache tells one from another.
struct CacheKey {
  std::string_view salt;
  std::span<const int32_t> tokens;
  std::span<const PromptMedium> media;
};

// A radix tree with a node for each full page of a prompt. A node has its KV page, and may have a snapshot
// of the state that follows it. Either may be in host memory; a node on the device has its parent there.
//
// A running sequence pins the nodes that it reads. Everything else, snapshots included, counts as available
// and is evicted on demand by GreedyDual: an entry's score is its worth plus the score of the last entry
// evicted before its latest use, and the lowest score goes first.
//
// Workers run steps in order, so a page can be entered as soon as the step that fills it has been planned,
// and reused as soon as its last reader has been.
class PrefixCache {
 public:
  struct Node;
  using Path = std::vector<Node*>;  // from a prompt's first page

  struct Match {
    Path path;            // as far as a sequence can resume
    int known_pages = 0;  // as far as the prompt has been seen, which may be further
  };

  PrefixCache(const wire::PoolSize& size, int pages_per_state);
  ~PrefixCache();

  // Device pages that are free or can be freed.
  int Available() const { return pool_.Free(kDevice) + held_[kDevice] - pinned_; }
  Pages Allocate(int count);
  void Free(std::span<const int32_t> pages) { pool_.Give(kDevice, pages); }
  // Adds to `step` the copies that must precede any use of the pages handed out so far.
  void FlushCopies(wire::Step& step);

  // Never reaches the last token, whose logits are needed.
  Match Find(const CacheKey& key) const;
  // What pinning `path` takes from Available().
  static int UnpinnedPages(const Path& path);
  // Pins a path from Find, brings it to the device, and returns the pages of a state that follows it.
  Pages Resume(const Path& path);
  // Pins a path that is already pinned.
  void Share(const Path& path);
  // Unpins.
  void Release(const Path& path, const SnapshotPlan& plan);
  static int32_t KvPage(const Node* node);

  // Lengthens a pinned path by the prompt's next page. Takes `page`, and frees it if the cache has its like.
  void Extend(Path& path, const CacheKey& key, int32_t page, uint64_t author);
  // Takes `pages`. Touch must follow.
  void AddSnapshot(Node* node, Pages pages, uint64_t author);
  // Renews what a prompt with this plan expects to be used again, and devalues what it has left behind.
  void Touch(const Path& path, const SnapshotPlan& plan);

  // The first node on the prompt's path whose KV or snapshot `author` computed, if any.
  Node* FirstWrittenBy(const CacheKey& key, uint64_t author) const;
  // Drops an unpinned node and all that follow it.
  void Erase(Node* node);

  const PagePool& pool() const { return pool_; }
  // Pages that no running sequence uses.
  int IdlePages(Tier tier) const { return held_[tier] - (tier == kDevice ? pinned_ : 0); }
  // Dies unless the tree is consistent, `paths` are its pins, and every page has exactly one owner.
  void CheckInvariants(std::span<const Path* const> paths, Pages allocated) const;

 private:
  struct Entry;
  using QueueKey = std::pair<double, uint64_t>;  // score, then time of use

  Node* Child(const Node* parent, const CacheKey& key, int depth) const;
  void Pin(Node* node);
  Pages RestoreSnapshot(Node* node);
  void Rate(Entry& entry, double worth);

  void EvictFromDevice();
  bool MakeHostRoom(int count);
  void Drop(Entry& entry);
  void Move(Entry& entry, Tier tier, Pages pages);
  void Store(Entry& entry, Tier tier, Pages pages);
  Pages Detach(Entry& entry);
  void Copy(const Pages& from, const Pages& to);

  bool IsDeadEnd(const Node& node) const;
  void Requeue(Node* node);
  void Dequeue(Entry& entry);

  const int pages_per_state_;
  PagePool pool_;
  std::unique_ptr<Node> root_;
  std::array<int, 2> held_ = {};  // pages in the tree, by tier
  int pinned_ = 0;                // of those on the device

  // What can leave each tier: snapshots, and unpinned nodes with no child in that tier.
  std::array<absl::btree_map<QueueKey, Entry*>, 2> queues_;
  std::array<double, 2> floors_ = {};
  uint64_t clock_ = 0;

  std::vector<wire::PageCopy> copies_;
  absl::flat_hash_set<int32_t> pages_in_last_copy_;
};

}  // namespace mekong::coordinator
