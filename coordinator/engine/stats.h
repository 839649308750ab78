// The engine's gauges and counters.
#pragma once

#include <cstdint>

namespace mekong::coordinator {

struct EngineStats {
  // Gauges. Requests are waiting or running; paused ones count among those.
  bool ready = false;  // a group of workers is formed and the engine is not draining
  int waiting_requests = 0;
  int running_requests = 0;
  int running_sequences = 0;
  int device_pages = 0;
  int used_pages = 0;    // on the device, that running sequences need
  int cached_pages = 0;  // on the device, that only the prefix cache holds
  int host_pages = 0;
  int cached_host_pages = 0;
  int drafts = 0;  // for each sequence in the latest decode step

  // Counters.
  int64_t steps = 0;
  int64_t prompt_tokens = 0;         // counted when a request draws its first token
  int64_t cached_prompt_tokens = 0;  // of those
  int64_t generated_tokens = 0;
  int64_t draft_tokens = 0;
  int64_t accepted_draft_tokens = 0;
  int64_t preemptions = 0;
  int64_t recoveries = 0;  // groups that formed after one was lost
};

}  // namespace mekong::coordinator
