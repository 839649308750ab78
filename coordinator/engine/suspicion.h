// Tells a sequence that kills workers from one that was merely running when they died.
#pragma once

namespace mekong::coordinator {

// A sequence computes the same bits each time, so one that kills workers does so at the same position, and
// never gets past it. Two losses in a row at one place make it a suspect, which runs alone; four convict it.
// So do many losses anywhere, with no new token between them.
class Suspicion {
 public:
  // The group was lost with positions [begin, end) of the sequence in flight.
  void OnLoss(int begin, int end) {
    losses_here_ = begin < end_ && begin_ < end ? losses_here_ + 1 : 1;
    begin_ = begin;
    end_ = end;
    ++losses_since_token_;
  }

  // Positions before `end` have been run.
  void OnProgress(int end, bool new_token) {
    if (end >= end_ + 2) losses_here_ = 0;  // with a decode step to spare, which a replay does not try
    if (new_token) losses_since_token_ = 0;
  }

  bool suspect() const { return losses_here_ >= 2 || losses_since_token_ >= 20; }
  bool convicted() const { return losses_here_ >= 4 || losses_since_token_ >= 40; }

 private:
  int begin_ = 0;
  int end_ = 0;
  int losses_here_ = 0;
  int losses_since_token_ = 0;
};

}  // namespace mekong::coordinator
