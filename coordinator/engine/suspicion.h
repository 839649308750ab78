// Tells a sequence that kills workers from one that was merely running when they died.
#pragma once

#include <algorithm>

namespace mekong::coordinator {

// The same bits always means that a sequence which kills workers does so at the same position each time,
// and never gets past it. Two losses at one place make it a suspect, which runs alone; two more convict it.
class Suspicion {
 public:
  // The group was lost with positions [begin, end) of the sequence in flight.
  void OnLoss(int begin, int end) {
    const bool same_place = points_ > 0 && begin <= last_end_ && last_begin_ <= end;
    points_ += same_place ? kRepeatPoints : 1;
    last_begin_ = begin;
    last_end_ = end;
    cleared_at_ = std::max(cleared_at_, end + 2);  // and a decode step, which a replay does not try
  }

  // Positions before `end` have been run.
  void OnProgress(int end) {
    if (end >= cleared_at_) points_ = 0;
  }

  bool suspect() const { return points_ > kRepeatPoints; }
  bool convicted() const { return points_ > 3 * kRepeatPoints; }

 private:
  static constexpr int kRepeatPoints = 16;

  int points_ = 0;
  int last_begin_ = 0;
  int last_end_ = 0;
  int cleared_at_ = 0;
};

}  // namespace mekong::coordinator
