#include "coordinator/engine/roster.h"

#include <algorithm>
#include <ranges>

#include "absl/log/check.h"

namespace mekong::coordinator {

using Phase = Sequence::Phase;

Roster::Roster(const EngineOptions& options) : options_(options) {
  for (int slot = 0; slot < options.limits.slots(); ++slot) free_slots_.insert(slot);
  Reset({});
}

void Roster::Reset(const wire::PoolSize& pool) {
  while (!running_.empty()) {
    Sequence& sequence = *running_.back();
    Unseat(sequence);
    Enqueue(sequence);
  }
  cache_.emplace(pool, options_.pages_per_state);
}

void Roster::Enqueue(Sequence& sequence) {
  sequence.phase = Phase::kWaiting;
  if (!sequence.request->paused) waiting_.insert(&sequence);
}

void Roster::End(Sequence& sequence) {
  if (sequence.phase == Phase::kRunning) Unseat(sequence);
  if (sequence.phase == Phase::kWaiting) waiting_.erase(&sequence);
  sequence.phase = Phase::kEnded;
}

void Roster::SetPaused(OpenRequest& request, bool paused) {
  request.paused = paused;
  for (Sequence& sequence : request.sequences) {
    if (sequence.phase != Phase::kWaiting) continue;
    waiting_.erase(&sequence);
    Enqueue(sequence);
  }
}

void Roster::Seat(Sequence& sequence) {
  waiting_.erase(&sequence);
  sequence.phase = Phase::kRunning;
  sequence.slot = free_slots_.extract(free_slots_.begin()).value();
  sequence.admitted = sequence.Length();
  running_.insert(std::ranges::upper_bound(running_, &sequence, ByRank()), &sequence);
  running_requests_ += sequence.request->running_sequences++ == 0;
}

void Roster::Unseat(Sequence& sequence) {
  cache_->Free(std::span(sequence.kv_pages).subspan(sequence.path.size()));
  cache_->Free(sequence.state_pages);
  cache_->Release(sequence.path, sequence.request->snapshots);
  free_slots_.insert(sequence.slot);
  running_.erase(std::ranges::lower_bound(running_, &sequence, ByRank()));
  running_requests_ -= --sequence.request->running_sequences == 0;
  static_cast<Residence&>(sequence) = {};
}

void Roster::Preempt(Sequence& sequence) {
  Unseat(sequence);
  Enqueue(sequence);
  ++preemptions_;
}

// Keeps a page back for each running sequence, or a newcomer would be preempted at once.
bool Roster::HasRoom(int pages) const {
  return pages + static_cast<int>(running_.size()) <= cache_->Available();
}

Sequence* Roster::IdleVictim() const {
  for (Sequence* sequence : running_ | std::views::reverse) {
    if (sequence->request->paused || IsSidelined(*sequence)) return sequence;
  }
  return nullptr;
}

Sequence* Roster::VictimFor(const Sequence& sequence) const {
  if (Sequence* idle = IdleVictim()) return idle;
  const bool outranks = !running_.empty() && sequence.request->priority < running_.back()->request->priority;
  return outranks ? running_.back() : nullptr;
}

void Roster::AddPages(Sequence& sequence, int tokens) {
  const Pages pages = cache_->Allocate(PagesFor(tokens) - sequence.kv_pages.size());
  sequence.kv_pages.insert(sequence.kv_pages.end(), pages.begin(), pages.end());
}

void Roster::Grow(Sequence& sequence, int tokens) {
  const int missing = PagesFor(tokens) - static_cast<int>(sequence.kv_pages.size());
  if (missing <= 0) return;
  while (sequence.phase == Phase::kRunning && cache_->Available() < missing) {
    Sequence* idle = IdleVictim();
    Preempt(idle != nullptr ? *idle : *running_.back());
  }
  if (sequence.phase == Phase::kRunning) AddPages(sequence, tokens);
}

bool Roster::HasSlotFor(const Sequence& sequence) const {
  return !free_slots_.empty() || VictimFor(sequence) != nullptr;
}

bool Roster::Admit(Sequence& sequence, PrefixCache::Match match) {
  const int hit_pages = match.path.size();
  const int own_pages = PagesFor(sequence.Length()) - hit_pages + options_.pages_per_state;
  while (free_slots_.empty() || !HasRoom(own_pages + PrefixCache::UnpinnedPages(match.path))) {
    Sequence* victim = VictimFor(sequence);
    if (victim == nullptr) return false;
    Preempt(*victim);  // evicts nothing, so the match stands
  }
  Seat(sequence);
  sequence.path = std::move(match.path);
  sequence.state_pages = cache_->Resume(sequence.path);
  for (const auto* node : sequence.path) sequence.kv_pages.push_back(PrefixCache::KvPage(node));
  AddPages(sequence, sequence.admitted);
  sequence.position = hit_pages * kPageTokens;
  if (match.known_pages > hit_pages) sequence.request->snapshots.AddFork(match.known_pages);
  return true;
}

bool Roster::Fork(Sequence& sequence, const Sequence& leader) {
  if (free_slots_.empty() || isolated_ != nullptr || !HasRoom(options_.pages_per_state + 1)) return false;
  Seat(sequence);
  sequence.position = sequence.admitted;
  sequence.state_pages = cache_->Allocate(options_.pages_per_state);
  sequence.kv_pages.assign(leader.kv_pages.begin(),
                           leader.kv_pages.begin() + sequence.admitted / kPageTokens);
  AddPages(sequence, sequence.admitted);
  return true;
}

std::optional<Pages> Roster::AllocateSnapshot() {
  if (cache_->Available() < options_.pages_per_state) return std::nullopt;
  return cache_->Allocate(options_.pages_per_state);
}

void Roster::Publish(Sequence& sequence, std::span<std::pair<int, Pages>> snapshots) {
  const OpenRequest& request = *sequence.request;
  for (int index = sequence.path.size(); index < sequence.position / kPageTokens; ++index) {
    cache_->Extend(sequence.path, request.Key(), sequence.kv_pages[index], request.id);
    const int32_t cached = PrefixCache::KvPage(sequence.path.back());
    if (std::exchange(sequence.kv_pages[index], cached) != cached)
      sequence.granted = std::min(sequence.granted, index);
  }
  for (auto& [depth, pages] : snapshots)
    cache_->AddSnapshot(sequence.path[depth - 1], std::move(pages), request.id);
  if (!snapshots.empty()) cache_->Touch(sequence.path, request.snapshots);
}

void Roster::ShareCached(Sequence& fork, const Sequence& leader) {
  fork.path = leader.path;
  cache_->Share(fork.path);
  std::copy_n(leader.kv_pages.begin(), fork.path.size(), fork.kv_pages.begin());
  fork.granted = std::min(fork.granted, leader.granted);
}

void Roster::Forget(const OpenRequest& request) {
  PrefixCache::Node* node = cache_->FirstWrittenBy(request.Key(), request.id);
  if (node == nullptr) return;
  if (PrefixCache::UnpinnedPages({node}) == 0) {
    for (Sequence* reader : std::vector(running_)) {
      if (std::ranges::find(reader->path, node) == reader->path.end()) continue;
      Preempt(*reader);
      for (Sequence& choice : reader->request->sequences) {
        if (choice.phase == Phase::kWaiting) choice.ignore_steps_ahead = choice.steps_ahead > 0;
      }
    }
  }
  cache_->Erase(node);
}

void Roster::FillStats(EngineStats& stats) const {
  stats.running_requests = running_requests_;
  stats.running_sequences = running_.size();
  stats.device_pages = cache_->pool().Size(kDevice);
  stats.used_pages = stats.device_pages - cache_->Available();
  stats.cached_pages = cache_->IdlePages(kDevice);
  stats.host_pages = cache_->pool().Size(kHost);
  stats.cached_host_pages = cache_->IdlePages(kHost);
  stats.preemptions = preemptions_;
}

void Roster::CheckInvariants() const {
  absl::btree_set<int> slots = free_slots_;
  std::vector<const PrefixCache::Path*> paths;
  Pages owned;
  for (const Sequence* sequence : running_) {
    CHECK(sequence->phase == Phase::kRunning);
    CHECK(slots.insert(sequence->slot).second);
    paths.push_back(&sequence->path);
    const auto own = std::ranges::mismatch(sequence->path, sequence->kv_pages, {}, PrefixCache::KvPage);
    CHECK(own.in1 == sequence->path.end());
    owned.insert(owned.end(), own.in2, sequence->kv_pages.end());
    owned.insert(owned.end(), sequence->state_pages.begin(), sequence->state_pages.end());
  }
  CHECK_EQ(slots.size(), options_.limits.slots());
  for (const Sequence* sequence : waiting_)
    CHECK(sequence->phase == Phase::kWaiting && !sequence->request->paused);
  cache_->CheckInvariants(paths, std::move(owned));
}

}  // namespace mekong::coordinator
