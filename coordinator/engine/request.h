// What the engine is asked for, and how it answers.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/engine/prompt_media.h"
#include "proto/step.pb.h"

namespace mekong::coordinator {

inline constexpr int kMaxChoices = 128;

// The caller has checked the token ids and the sampling parameters. The engine checks what fits.
struct EngineRequest {
  std::vector<int32_t> prompt;
  // With the seed drawn. The engine sets `choice`, and ends a reply at any of its stop_token_ids.
  wire::Sampling sampling;
  int choices = 1;
  // For each choice; lowered to what the model's length and the pool leave after the prompt. 0 only reads
  // the prompt, for its logprobs.
  int max_tokens = 1;
  int priority = 0;  // lower goes first, and may preempt higher
  absl::Time deadline = absl::InfiniteFuture();
  std::string cache_salt;  // requests share cached prefixes only if this is equal
  // Prompt lengths at which later prompts are likely to part from this one, such as the end of the system
  // turn. The first and the last few are used.
  std::vector<int> fork_hints;
  // In order. Their pixels stay until the request ends, since its prompt may have to be read again.
  std::vector<PromptMedium> media;
  std::shared_ptr<const void> media_lease;  // whatever accounts for that memory
};

enum class FinishReason { kStop, kLength };

// The next part of one choice. The views last until the call returns.
struct ChoiceDelta {
  int choice = 0;
  std::span<const int32_t> tokens;                      // may be empty; a stop token is the last of them
  std::span<const wire::TokenLogprob* const> logprobs;  // one a token, if asked for
  std::optional<FinishReason> finish;                   // set on a choice's last delta
};

struct Usage {
  int prompt_tokens = 0;
  int cached_tokens = 0;      // of the prompt, that were never computed for this request
  int completion_tokens = 0;  // handed to the sink, over all choices
  int draft_tokens = 0;
  int accepted_draft_tokens = 0;
};

// Called on the engine's thread, which every request shares: no call may block. It may use the Engine and
// the request's handle. Calls can begin before Submit has returned.
class RequestSink {
 public:
  virtual ~RequestSink() = default;

  // If asked for, once and before any delta: for every prompt token but the first.
  virtual void OnPromptLogprobs(std::vector<wire::TokenLogprob> logprobs) = 0;
  virtual void OnDelta(const ChoiceDelta& delta) = 0;
  // The last call, made exactly once for every accepted request: OK when all its choices have ended, else
  // CANCELLED, DEADLINE_EXCEEDED, UNAVAILABLE (no workers, or shutting down), RESOURCE_EXHAUSTED (the pool
  // shrank, or it was paused for long in a full queue) or INTERNAL (this request cannot be computed).
  virtual void OnEnd(const absl::Status& status, const Usage& usage) = 0;
};

}  // namespace mekong::coordinator
