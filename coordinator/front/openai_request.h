// The bodies of OpenAI's requests, with vLLM's additions, as requests of our own API.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/inference.pb.h"

namespace mekong::coordinator {

// How the answer is to be written.
struct OpenAiOptions {
  bool chat = false;
  bool stream = false;
  bool include_usage = false;
  bool continuous_usage = false;
  bool include_reasoning = true;
  bool echo = false;
  bool logprobs = false;
  bool prompt_logprobs = false;
  bool token_ids = false;
  bool tokens_as_ids = false;  // "token_id:7" for a token's text
  int choices = 1;             // for each prompt

  bool needs_prompt_ids() const { return echo || token_ids || continuous_usage; }
};

struct OpenAiRequest {
  OpenAiOptions options;
  std::vector<v1::GenerateRequest> prompts;  // one in a chat
};

// A body that names another model than `model` is NOT_FOUND.
absl::StatusOr<OpenAiRequest> ParseChatCompletion(std::string_view body, std::string_view model);
absl::StatusOr<OpenAiRequest> ParseCompletion(std::string_view body, std::string_view model);

struct OpenAiTokenizeRequest {
  v1::TokenizeRequest request;
  bool token_strings = false;
};

absl::StatusOr<OpenAiTokenizeRequest> ParseTokenize(std::string_view body, std::string_view model);
absl::StatusOr<v1::DetokenizeRequest> ParseDetokenize(std::string_view body, std::string_view model);

absl::Status CheckModelName(std::string_view asked, std::string_view model);

}  // namespace mekong::coordinator
