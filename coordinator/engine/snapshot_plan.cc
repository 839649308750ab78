#include "coordinator/engine/snapshot_plan.h"

#include <algorithm>
#include <bit>

#include "coordinator/engine/page_pool.h"

namespace mekong::coordinator {
namespace {

constexpr int kFirstHints = 2;
constexpr int kLastHints = 4;
constexpr int kMinIntervalPages = 16;
// A client that renders its own template gives no hints, and its next prompt rewrites the last few tokens.
constexpr int kUnstableTail = 32;

}  // namespace

SnapshotPlan::SnapshotPlan(int prompt_length, std::span<const int> fork_hints, int pages_per_state)
    : prospects_(PagesFor(prompt_length)) {  // a hit ends before the last token
  // At this spacing the spare snapshots take no more room than the KV between them.
  const int interval = std::bit_ceil<unsigned>(std::max(kMinIntervalPages, pages_per_state));
  for (int depth = interval; depth <= last_depth(); depth += interval) prospects_[depth] = Prospect::kSpare;
  prospects_.back() = Prospect::kSpare;

  std::vector<int> hints(fork_hints.begin(), fork_hints.end());
  std::ranges::sort(hints);
  if (hints.size() > kFirstHints + kLastHints)
    hints.erase(hints.begin() + kFirstHints, hints.end() - kLastHints);
  if (hints.empty() || hints.back() < prompt_length - kUnstableTail)
    hints.push_back(prompt_length - kUnstableTail);
  for (const int hint : hints) AddFork(hint / kPageTokens);
}

void SnapshotPlan::AddFork(int depth) {
  depth = std::min(depth, last_depth());
  if (depth > 0) prospects_[depth] = Prospect::kLikely;
}

}  // namespace mekong::coordinator
