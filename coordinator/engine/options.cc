#include "coordinator/engine/options.h"

#include <algorithm>

#include "coordinator/engine/draft_policy.h"
#include "coordinator/engine/page_pool.h"

namespace mekong::coordinator {
namespace {

struct Sizes {
  int slots;
  int prefill_tokens;
};

Sizes DefaultSizes(const LimitOptions& options) {
  // With less, full-size buffers would crowd out the cache, which holds few sequences in any case.
  constexpr int64_t kRoomyBytes = int64_t{6} << 30;
  if (!options.gpu) return {64, 512};
  return options.spare_gpu_bytes.value_or(kRoomyBytes) < kRoomyBytes ? Sizes{32, 2048} : Sizes{256, 8192};
}

}  // namespace

// Every pass reads all the weights, so a prefill pass is large enough to hide that and no larger: the
// workers' activations grow with it, and their logits with the decode rows.
wire::Limits DefaultLimits(const LimitOptions& options) {
  const Sizes sizes = DefaultSizes(options);
  wire::Limits limits;
  limits.set_slots(options.slots.value_or(sizes.slots));
  limits.set_max_model_len(options.max_model_len);
  limits.set_max_prefill_rows(PagesFor(options.max_prefill_tokens.value_or(sizes.prefill_tokens)) *
                              kPageTokens);
  limits.set_max_drafts(options.speculate.value_or(kMaxDrafts));
  // Drafts lose on a larger batch than these rows hold, but a fixed number is what the user asked for.
  const int fixed_rows = limits.slots() * (1 + options.speculate.value_or(0));
  limits.set_max_decode_rows(std::max(fixed_rows, options.gpu ? 512 : 2 * kPageTokens));
  limits.set_token_count(options.token_count);
  return limits;
}

}  // namespace mekong::coordinator
