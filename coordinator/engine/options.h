// The engine's settings, and the limits that size the workers' buffers.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/time/time.h"
#include "proto/model.pb.h"
#include "proto/step.pb.h"

namespace mekong::coordinator {

struct LimitOptions {
  bool gpu = false;
  std::optional<int64_t> spare_gpu_bytes;  // what the weights leave
  int max_model_len = 0;                   // the user's, else the model's
  int token_count = 0;
  std::optional<int> slots;               // sequences that run at once
  std::optional<int> speculate;           // 0 to 5
  std::optional<int> max_prefill_tokens;  // in one step; rounded up to a multiple of 64
};

wire::Limits DefaultLimits(const LimitOptions& options);

struct EngineOptions {
  wire::Limits limits;
  int pages_per_state = 0;  // from the shard plan
  int ranks = 1;
  wire::ModelShape::Vision vision;
  bool prefix_cache = true;
  // Drafts in every step, at most limits.max_drafts. Unset, they follow acceptance and load.
  std::optional<int> speculate;
  int max_open_requests = 4096;
  // When that many are open, one whose client has read nothing for this long loses its place.
  absl::Duration max_pause = absl::Minutes(2);
  // How long a prompt may hold up the streams that are running.
  absl::Duration max_stall = absl::Milliseconds(100);
  // How long open requests wait for a lost group to form again.
  absl::Duration recovery_timeout = absl::Minutes(5);
};

}  // namespace mekong::coordinator
