// What the workers' vision tower is in the middle of, and which media's embeddings they hold.
#pragma once

#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "coordinator/engine/options.h"
#include "coordinator/engine/prompt_media.h"

namespace mekong::coordinator {

// The workers' rows of embeddings are used as a ring, so the oldest are overwritten.
class EmbeddingCache {
 public:
  explicit EmbeddingCache(const EngineOptions& options) : options_(options) {}

  bool Has(const PromptMedium& medium) const { return entries_.contains(medium.layout.key()); }
  // Returns its first row. Until NewStep, no encoding will overwrite it.
  int Read(const PromptMedium& medium);
  void NewStep() { ++step_; }

  // Adds the next slice of `medium` to the step and returns its work: as much as fits in `max_work`, but at
  // least one unit. Any other unfinished medium is given up. Returns 0 if this step reads the rows it needs.
  double Encode(const PromptMedium& medium, double max_work, wire::Step& step);

  void Clear() {
    entries_.clear();
    unfinished_.reset();
  }

 private:
  struct Entry {
    int first_row;
    int rows;
    int64_t read_in_step = -1;
  };
  struct Unfinished {
    std::string key;
    int first_row;
    int next_unit = 0;
  };

  // Evicts what is in the way, and returns the first row.
  std::optional<int> MakeRoom(int rows);

  const EngineOptions& options_;
  absl::flat_hash_map<std::string, Entry> entries_;  // by key
  std::optional<Unfinished> unfinished_;
  int next_row_ = 0;
  int64_t step_ = 0;
};

}  // namespace mekong::coordinator
