// Where in a prompt the recurrent state is worth saving.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace mekong::coordinator {

// How likely a later prompt is to resume at a boundary between pages.
enum class Prospect : uint8_t { kNone, kSpare, kLikely };

// A depth counts pages: the snapshot at depth d is the state before token 64 d.
class SnapshotPlan {
 public:
  SnapshotPlan() = default;  // no snapshots
  SnapshotPlan(int prompt_length, std::span<const int> fork_hints, int pages_per_state);

  // Notes that another prompt parts from this one after `depth` pages.
  void AddFork(int depth);

  Prospect At(int depth) const { return depth < prospects_.size() ? prospects_[depth] : Prospect::kNone; }
  // The depth of the last snapshot; -1 if there can be none.
  int last_depth() const { return static_cast<int>(prospects_.size()) - 1; }

 private:
  std::vector<Prospect> prospects_;
};

}  // namespace mekong::coordinator
