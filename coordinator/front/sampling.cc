#include "coordinator/front/sampling.h"

#include <algorithm>
#include <limits>
#include <string>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "coordinator/front/field_error.h"
#include "coordinator/front/request_limits.h"

namespace mekong::coordinator {
namespace {

constexpr int kMaxInt = std::numeric_limits<int32_t>::max();
constexpr int kMaxStopStrings = 64;
constexpr int kMaxStopBytes = 16384;
constexpr int kMaxStopTokens = 128;
constexpr int kMaxBiases = 1024;
// Below this, dividing a logit by the temperature could overflow.
constexpr float kGreedyTemperature = 1e-5f;

// NaN is in no range.
template <typename T>
absl::Status CheckRange(std::string_view field, T value, T low, T high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return FieldError(field, "must be from ", low, " to ", high, ", not ", value);
}

absl::Status CheckCount(std::string_view field, int count, int limit) {
  if (count <= limit) return absl::OkStatus();
  return FieldError(field, "has ", count, " entries; the limit is ", limit);
}

absl::Status CheckDistribution(const v1::Sampling& sampling, int token_count) {
  ABSL_RETURN_IF_ERROR(CheckRange("temperature", sampling.temperature(), 0.f, 100.f));
  ABSL_RETURN_IF_ERROR(CheckRange("top_k", sampling.top_k(), 0, kMaxInt));
  ABSL_RETURN_IF_ERROR(CheckRange("top_p", sampling.top_p(), 0.f, 1.f));
  if (sampling.top_p() == 0) return FieldError("top_p", "must be above 0");
  ABSL_RETURN_IF_ERROR(CheckRange("min_p", sampling.min_p(), 0.f, 1.f));
  ABSL_RETURN_IF_ERROR(CheckRange("presence_penalty", sampling.presence_penalty(), -2.f, 2.f));
  ABSL_RETURN_IF_ERROR(CheckRange("frequency_penalty", sampling.frequency_penalty(), -2.f, 2.f));
  ABSL_RETURN_IF_ERROR(CheckRange("repetition_penalty", sampling.repetition_penalty(), 0.01f, 100.f));
  ABSL_RETURN_IF_ERROR(CheckCount("logit_bias", sampling.logit_bias_size(), kMaxBiases));
  for (const auto& [id, bias] : sampling.logit_bias()) {
    ABSL_RETURN_IF_ERROR(CheckTokenIds("logit_bias", {&id, 1}, token_count));
    ABSL_RETURN_IF_ERROR(CheckRange("logit_bias", bias, -100.f, 100.f));
  }
  return absl::OkStatus();
}

absl::Status CheckEnding(const v1::Sampling& sampling, const v1::ModelInfo& model) {
  ABSL_RETURN_IF_ERROR(CheckRange("max_tokens", sampling.max_tokens(), 0, kMaxInt));
  ABSL_RETURN_IF_ERROR(CheckRange("min_tokens", sampling.min_tokens(), 0, sampling.max_tokens()));
  ABSL_RETURN_IF_ERROR(CheckCount("stop", sampling.stop_size(), kMaxStopStrings));
  size_t stop_bytes = 0;
  for (const std::string& stop : sampling.stop()) stop_bytes += stop.size();
  if (stop_bytes > kMaxStopBytes) {
    return FieldError("stop", "has ", stop_bytes, " bytes; the limit is ", kMaxStopBytes);
  }
  ABSL_RETURN_IF_ERROR(CheckCount("stop_token_ids", sampling.stop_token_ids_size(), kMaxStopTokens));
  return CheckTokenIds("stop_token_ids", sampling.stop_token_ids(), model.vocab_size());
}

wire::Sampling ToWire(const v1::Sampling& sampling, const v1::ModelInfo& model) {
  thread_local absl::BitGen random;
  wire::Sampling wire;
  wire.set_seed(sampling.has_seed() ? sampling.seed() : absl::Uniform<uint64_t>(random));
  wire.set_temperature(sampling.temperature() < kGreedyTemperature ? 0 : sampling.temperature());
  wire.set_top_k(sampling.top_k() < model.token_count() ? sampling.top_k() : 0);
  wire.set_top_p(sampling.top_p());
  wire.set_min_p(sampling.min_p());
  wire.set_presence_penalty(sampling.presence_penalty());
  wire.set_frequency_penalty(sampling.frequency_penalty());
  wire.set_repetition_penalty(sampling.repetition_penalty());
  *wire.mutable_logit_bias() = sampling.logit_bias();
  wire.set_min_tokens(std::min(sampling.min_tokens(), model.max_model_len()));
  *wire.mutable_stop_token_ids() = sampling.stop_token_ids();
  if (!sampling.ignore_eos()) wire.mutable_stop_token_ids()->MergeFrom(model.eos_token_ids());
  if (sampling.has_logprobs()) wire.set_logprobs(sampling.logprobs());
  if (sampling.has_prompt_logprobs()) wire.set_prompt_logprobs(sampling.prompt_logprobs());
  return wire;
}

}  // namespace

absl::Status CheckTokenIds(std::string_view field, std::span<const int32_t> ids, int count) {
  const auto bad = std::ranges::find_if(ids, [&](int32_t id) { return id < 0 || id >= count; });
  if (bad == ids.end()) return absl::OkStatus();
  return FieldError(field, "token id ", *bad, " is out of range; this model's go from 0 to ", count - 1);
}

absl::Status ResolveSampling(const v1::Sampling& asked, const v1::ModelInfo& model, EngineRequest& request) {
  v1::Sampling sampling = model.default_sampling();
  sampling.set_max_tokens(model.max_model_len());
  sampling.set_n(1);
  sampling.MergeFrom(asked);

  ABSL_RETURN_IF_ERROR(CheckDistribution(sampling, model.token_count()));
  ABSL_RETURN_IF_ERROR(CheckEnding(sampling, model));
  ABSL_RETURN_IF_ERROR(CheckRange("logprobs", sampling.logprobs(), 0, kMaxAlternatives));
  ABSL_RETURN_IF_ERROR(CheckRange("prompt_logprobs", sampling.prompt_logprobs(), 0, kMaxAlternatives));
  ABSL_RETURN_IF_ERROR(CheckRange("n", sampling.n(), 1, kMaxChoices));

  request.sampling = ToWire(sampling, model);
  request.choices = sampling.n();
  request.max_tokens = std::min(sampling.max_tokens(), model.max_model_len());
  return absl::OkStatus();
}

}  // namespace mekong::coordinator
