// Decides what one step computes.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "coordinator/engine/options.h"
#include "coordinator/engine/roster.h"
#include "proto/step.pb.h"

namespace mekong::coordinator {

// One sequence's part in a step.
struct Task {
  Sequence* sequence;
  int slot;
  // The positions of a chunk; for a decode step, a range that holds those that it will run.
  int begin;
  int end;
  int max_tokens;  // that it draws: 0 for a chunk that does not
  bool decodes;
};

// What the scheduler remembers of a step until its result is in.
struct StepRecord {
  std::vector<Task> tasks;  // a fork's after its leader's
  int batch = 0;            // decoding sequences
  int drafts = 0;
  double prefill_work = 0;  // as PrefillBudget counts it
};

// Good for one step: call AddDecode, AddPrompts and Finish.
class StepBuilder {
 public:
  StepBuilder(const EngineOptions& options, Roster& roster, wire::Step& step);

  // The sequences that are ready to decode.
  int Decoders() const { return decoders_.size(); }
  void AddDecode(int drafts);
  // Admits sequences, and adds chunks of up to `max_work` if any stream is decoding. `shortest_first`, on
  // every other step, lets short prompts pass a long one without starving it.
  void AddPrompts(double max_work, bool shortest_first);
  // Has no tasks if there is nothing to do.
  StepRecord Finish();

 private:
  // A prefill chunk's results, which enter the cache once nothing more can be evicted or read in this step.
  struct Publication {
    Sequence* sequence;
    std::vector<std::pair<int, Pages>> snapshots;  // by depth
    std::vector<Sequence*> forks;
  };

  void AdmitWaiting();
  bool MayJoinPrompts(const Sequence& sequence) const;
  bool AwaitsSharedPrefix(const Sequence& sequence, int hit_pages);
  bool TryAdmit(Sequence& sequence, PrefixCache::Match match);
  void AddAdmission(const Sequence& sequence, bool with_prompt_logprobs);

  int RowsToRun(const Sequence& sequence, bool replay) const;
  int RowsWhosePixelsFit(const Sequence& sequence, int rows) const;
  void AddChunk(Sequence& sequence);
  void AddPixels(wire::Chunk& chunk, Sequence& sequence);
  void AddSnapshots(wire::Chunk& chunk, Publication& publication);
  void AddForks(wire::Chunk& chunk, Publication& publication);
  void AddTask(const Task& task);

  const EngineOptions& options_;
  Roster& roster_;
  wire::Step& step_;
  StepRecord record_;

  std::vector<Sequence*> decoders_;
  std::vector<Sequence*> readers_;  // running, with tokens left to prefill or replay
  std::vector<Publication> publications_;
  double max_work_ = 0;
  size_t pixel_bytes_ = 0;
  int prefill_rows_left_;
  int replay_rows_left_;
  int snapshots_left_;
  size_t admission_bytes_ = 0;
};

}  // namespace mekong::coordinator
