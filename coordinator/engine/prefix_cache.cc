#include "coordinator/engine/prefix_cache.h"

#include <algorithm>
#include <ranges>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"

namespace mekong::coordinator {
namespace {

// The worth of a snapshot that only an edit would reach, against one that the next turn will.
constexpr double kSpareWorth = 1.0 / 16;

// A page's tokens, on a first page the salt, and the media that begin in it, whose tokens are all alike.
std::string LabelOf(const CacheKey& key, int index) {
  const int begin = index * kPageTokens;
  std::string label(reinterpret_cast<const char*>(&key.tokens[begin]), kPageTokens * sizeof(int32_t));
  if (index == 0) absl::StrAppend(&label, key.salt.size(), ":", key.salt);
  for (const PromptMedium& medium : MediaWithin(key.media, begin, begin + kPageTokens)) {
    if (medium.Begin() >= begin) absl::StrAppend(&label, medium.Begin(), ":", medium.layout.key());
  }
  return label;
}

}  // namespace

// A node's KV page, or its snapshot.
struct PrefixCache::Entry {
  Node* node;
  Pages pages;  // empty if there is none
  Tier tier = kDevice;
  uint64_t author = 0;
  double worth = 0;
  QueueKey rating;
  std::optional<QueueKey> queued_as;
};

struct PrefixCache::Node {
  std::string label;
  Node* parent = nullptr;
  absl::flat_hash_map<std::string_view, std::unique_ptr<Node>> children;  // by label
  int children_on_device = 0;
  int pins = 0;
  Entry kv = {this};
  Entry snapshot = {this};

  bool HasSnapshot() const { return !snapshot.pages.empty(); }
  bool IsFork() const { return children.size() > 1; }

  // This node and its descendants, parents first.
  std::vector<Node*> Subtree() {
    std::vector<Node*> nodes = {this};
    for (size_t i = 0; i < nodes.size(); ++i) {
      for (const auto& [child_label, child] : nodes[i]->children) nodes.push_back(child.get());
    }
    return nodes;
  }
};

PrefixCache::PrefixCache(const wire::PoolSize& size, int pages_per_state)
    : pages_per_state_(pages_per_state),
      pool_(size.device_pages(), size.host_pages()),
      root_(std::make_unique<Node>()) {}

PrefixCache::~PrefixCache() {
  // From the leaves up, as a long prompt is too deep for the destructors' own recursion.
  for (Node* node : root_->Subtree() | std::views::reverse) node->children.clear();
}

Pages PrefixCache::Allocate(int count) {
  while (pool_.Free(kDevice) < count) EvictFromDevice();
  return pool_.Take(kDevice, count);
}

void PrefixCache::FlushCopies(wire::Step& step) {
  for (wire::PageCopy& copy : copies_) *step.add_copies() = std::move(copy);
  copies_.clear();
  pages_in_last_copy_.clear();
}

PrefixCache::Node* PrefixCache::Child(const Node* parent, const CacheKey& key, int depth) const {
  const auto found = parent->children.find(LabelOf(key, depth));
  return found == parent->children.end() ? nullptr : found->second.get();
}

PrefixCache::Match PrefixCache::Find(const CacheKey& key) const {
  Match match;
  int resumable = 0;
  Node* node = root_.get();
  while (match.known_pages < PagesFor(key.tokens.size()) - 1) {
    node = Child(node, key, match.known_pages);
    if (node == nullptr) break;
    match.path.push_back(node);
    ++match.known_pages;
    if (pages_per_state_ == 0 || node->HasSnapshot()) resumable = match.known_pages;
  }
  match.path.resize(resumable);
  return match;
}

int PrefixCache::UnpinnedPages(const Path& path) { return std::ranges::count(path, 0, &Node::pins); }

int32_t PrefixCache::KvPage(const Node* node) { return node->kv.pages.front(); }

void PrefixCache::Pin(Node* node) {
  if (node->pins++ > 0) return;
  pinned_ += node->kv.tier == kDevice;
  Dequeue(node->kv);
}

void PrefixCache::Share(const Path& path) {
  for (Node* node : path) Pin(node);
}

Pages PrefixCache::Resume(const Path& path) {
  Share(path);
  Pages state =
      path.empty() || pages_per_state_ == 0 ? Allocate(pages_per_state_) : RestoreSnapshot(path.back());
  for (Node* node : path) {
    if (node->kv.tier == kHost) Move(node->kv, kDevice, Allocate(1));
  }
  return state;
}

Pages PrefixCache::RestoreSnapshot(Node* node) {
  // Out of the tree, the snapshot is safe from the evictions that make room for its copy.
  Entry& snapshot = node->snapshot;
  Tier tier = snapshot.tier;
  Pages saved = Detach(snapshot);
  if (Available() < pages_per_state_) return saved;  // no room for two, so the sequence takes this one

  Pages state = Allocate(pages_per_state_);
  Copy(saved, state);
  if (tier == kHost && node->IsFork() && Available() >= pages_per_state_) {  // it will be wanted often
    pool_.Give(kHost, saved);
    saved = Allocate(pages_per_state_);
    Copy(state, saved);
    tier = kDevice;
  }
  Store(snapshot, tier, std::move(saved));
  Rate(snapshot, snapshot.worth);
  Requeue(node);
  return state;
}

void PrefixCache::Release(const Path& path, const SnapshotPlan& plan) {
  Touch(path, plan);
  for (Node* node : path) {
    if (--node->pins > 0) continue;
    --pinned_;
    Requeue(node);
  }
}

void PrefixCache::Extend(Path& path, const CacheKey& key, int32_t page, uint64_t author) {
  Node* parent = path.empty() ? root_.get() : path.back();
  Node* node = Child(parent, key, path.size());
  if (node == nullptr) {
    auto child = std::make_unique<Node>();
    node = child.get();
    node->label = LabelOf(key, path.size());
    node->parent = parent;
    parent->children.emplace(node->label, std::move(child));
  } else if (node->kv.tier == kHost) {
    pool_.Give(kHost, Detach(node->kv));
  }
  if (node->kv.pages.empty()) {
    Store(node->kv, kDevice, {page});
    node->kv.author = author;
  } else {
    Free({&page, 1});
  }
  Pin(node);
  path.push_back(node);
}

void PrefixCache::AddSnapshot(Node* node, Pages pages, uint64_t author) {
  if (node->HasSnapshot()) return Free(pages);
  Store(node->snapshot, kDevice, std::move(pages));
  node->snapshot.author = author;
}

void PrefixCache::Rate(Entry& entry, double worth) {
  entry.worth = worth;
  entry.rating = {floors_[entry.tier] + worth, ++clock_};
}

void PrefixCache::Touch(const Path& path, const SnapshotPlan& plan) {
  const int size = path.size();
  int shared_depth = 0;  // other prompts keep the pages up to here
  for (int depth = 1; depth <= size; ++depth) {
    Node* node = path[depth - 1];
    if (!node->HasSnapshot()) continue;
    // Pages of work saved, for each page held.
    const double saved = depth - shared_depth;
    const bool likely = node->IsFork() || plan.At(depth) == Prospect::kLikely;
    const double worth = saved / (saved + pages_per_state_) * (likely ? 1 : kSpareWorth);
    const bool superseded = size >= plan.last_depth() && worth < node->snapshot.worth;
    if (likely || superseded || plan.At(depth) == Prospect::kSpare) {
      Rate(node->snapshot, worth);
      Requeue(node);
    }
    if (node->IsFork()) shared_depth = depth;
  }
  // A page is worth as much as the best snapshot that needs it. Pinned, it is in no queue.
  double worth = pages_per_state_ == 0 ? 1 : 0;
  for (Node* node : path | std::views::reverse) {
    if (node->HasSnapshot()) worth = std::max(worth, node->snapshot.worth);
    if (floors_[kDevice] + worth >= node->kv.rating.first) Rate(node->kv, worth);
  }
}

PrefixCache::Node* PrefixCache::FirstWrittenBy(const CacheKey& key, uint64_t author) const {
  Node* node = root_.get();
  for (int depth = 0; depth < key.tokens.size() / kPageTokens; ++depth) {
    node = Child(node, key, depth);
    if (node == nullptr || node->kv.author == author) return node;
    if (node->HasSnapshot() && node->snapshot.author == author) return node;
  }
  return nullptr;
}

void PrefixCache::Erase(Node* node) {
  Node* parent = node->parent;
  for (Node* doomed : node->Subtree() | std::views::reverse) {
    CHECK_EQ(doomed->pins, 0);
    for (Entry* entry : {&doomed->snapshot, &doomed->kv}) pool_.Give(entry->tier, Detach(*entry));
    auto& siblings = doomed->parent->children;
    siblings.erase(siblings.find(doomed->label));
  }
  Requeue(parent);
}

void PrefixCache::EvictFromDevice() {
  CHECK(!queues_[kDevice].empty());
  const auto [key, entry] = *queues_[kDevice].begin();
  floors_[kDevice] = std::max(floors_[kDevice], key.first);
  if (IsDeadEnd(*entry->node)) return Drop(*entry);
  const int count = entry->pages.size();
  if (pool_.Free(kHost) >= count) return Move(*entry, kHost, pool_.Take(kHost, count));
  // Making room may take the entry itself away, so the caller's loop comes back for it.
  if (!MakeHostRoom(count)) Drop(*entry);
}

// Drops one entry from host memory, unless `count` pages can never be had there.
bool PrefixCache::MakeHostRoom(int count) {
  if (count > pool_.Size(kHost) || queues_[kHost].empty()) return false;
  const auto [key, entry] = *queues_[kHost].begin();
  floors_[kHost] = std::max(floors_[kHost], key.first);
  Drop(*entry);
  return true;
}

void PrefixCache::Drop(Entry& entry) {
  if (&entry == &entry.node->kv) return Erase(entry.node);
  pool_.Give(entry.tier, Detach(entry));
  Requeue(entry.node);
}

void PrefixCache::Move(Entry& entry, Tier tier, Pages pages) {
  Copy(entry.pages, pages);
  pool_.Give(entry.tier, Detach(entry));
  Store(entry, tier, std::move(pages));
  Rate(entry, entry.worth);
  Requeue(entry.node);
  Requeue(entry.node->parent);
}

// Store and Detach alone change an entry's pages, and keep the counts.
void PrefixCache::Store(Entry& entry, Tier tier, Pages pages) {
  entry.tier = tier;
  entry.pages = std::move(pages);
  held_[tier] += entry.pages.size();
  if (&entry == &entry.node->kv && tier == kDevice) {
    ++entry.node->parent->children_on_device;
    pinned_ += entry.node->pins > 0;
  }
}

Pages PrefixCache::Detach(Entry& entry) {
  Dequeue(entry);
  held_[entry.tier] -= entry.pages.size();
  if (&entry == &entry.node->kv && entry.tier == kDevice) {
    --entry.node->parent->children_on_device;
    pinned_ -= entry.node->pins > 0;
  }
  return std::exchange(entry.pages, {});
}

// Workers run one PageCopy's pairs at once, so a page that comes up again starts the next.
void PrefixCache::Copy(const Pages& from, const Pages& to) {
  const auto seen = [&](int32_t page) { return pages_in_last_copy_.contains(page); };
  if (copies_.empty() || std::ranges::any_of(from, seen) || std::ranges::any_of(to, seen)) {
    copies_.emplace_back();
    pages_in_last_copy_.clear();
  }
  copies_.back().mutable_from_pages()->Add(from.begin(), from.end());
  copies_.back().mutable_to_pages()->Add(to.begin(), to.end());
  pages_in_last_copy_.insert(from.begin(), from.end());
  pages_in_last_copy_.insert(to.begin(), to.end());
}

// KV that leads to no snapshot saves no work. It only shows where a later prompt forks.
bool PrefixCache::IsDeadEnd(const Node& node) const {
  return pages_per_state_ > 0 && node.children.empty() && !node.HasSnapshot();
}

void PrefixCache::Requeue(Node* node) {
  if (node == root_.get()) return;
  const auto enqueue = [&](Entry& entry, QueueKey key) {
    queues_[entry.tier].emplace(key, &entry);
    entry.queued_as = key;
  };
  Entry& kv = node->kv;
  Dequeue(kv);
  Dequeue(node->snapshot);
  if (node->HasSnapshot()) enqueue(node->snapshot, node->snapshot.rating);
  if (node->pins == 0 && (kv.tier == kDevice ? node->children_on_device == 0 : node->children.empty())) {
    enqueue(kv, {IsDeadEnd(*node) ? 0 : kv.rating.first, kv.rating.second});
  }
}

void PrefixCache::Dequeue(Entry& entry) {
  if (entry.queued_as) queues_[entry.tier].erase(*std::exchange(entry.queued_as, std::nullopt));
}

void PrefixCache::CheckInvariants(std::span<const Path* const> paths, Pages allocated) const {
  absl::flat_hash_map<const Node*, int> pins;
  for (const Path* path : paths) {
    for (const Node* node : *path) ++pins[node];
  }
  CHECK_EQ(pins.size(), pinned_);
  CHECK_EQ(allocated.size() + held_[kDevice] + pool_.Free(kDevice), pool_.Size(kDevice));

  size_t queued = 0;
  for (const Node* node : root_->Subtree() | std::views::drop(1)) {
    CHECK_EQ(node->pins, pins[node]);
    CHECK(node->kv.tier == kHost ? node->pins == 0 : node->parent->kv.tier == kDevice);
    const bool has_child = node->kv.tier == kDevice ? node->children_on_device > 0 : !node->children.empty();
    CHECK_EQ(node->kv.queued_as.has_value(), node->pins == 0 && !has_child);
    CHECK_EQ(node->snapshot.queued_as.has_value(), node->HasSnapshot());
    for (const Entry* entry : {&node->kv, &node->snapshot}) {
      queued += entry->queued_as.has_value();
      allocated.insert(allocated.end(), entry->pages.begin(), entry->pages.end());
    }
  }
  CHECK_EQ(queued, queues_[kDevice].size() + queues_[kHost].size());

  PagePool rest = pool_;
  for (const Tier tier : {kDevice, kHost}) {
    const Pages free = rest.Take(tier, rest.Free(tier));
    allocated.insert(allocated.end(), free.begin(), free.end());
  }
  std::ranges::sort(allocated);
  CHECK(std::ranges::equal(allocated, std::views::iota(0, pool_.Size(kDevice) + pool_.Size(kHost))));
}

}  // namespace mekong::coordinator
