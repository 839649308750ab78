// The engine's tokens in, the API's messages out. What the messages join to does not depend on how the tokens
// were grouped.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "coordinator/engine/request.h"
#include "coordinator/text/reply_parser.h"
#include "proto/inference.pb.h"

namespace mekong::coordinator {

// How a request's tokens are to be read.
struct ReplyRules {
  const Tokenizer* tokenizer = nullptr;
  ReplyFormat format;
  std::vector<std::string> stop;
  bool include_stop_string = false;
  std::vector<int32_t> stop_token_ids;  // they have no text
  int min_tokens = 0;
};

v1::TokenLogprob ToPublic(const wire::TokenLogprob& logprob);

// Builds one choice.
class ReplyBuilder {
 public:
  // `rules` must outlive it.
  explicit ReplyBuilder(const ReplyRules& rules);

  // `logprobs` is empty, or has one a token. Tokens after a stop string are dropped. Not after finished().
  v1::GenerateResponse Push(std::span<const int32_t> tokens, std::span<const wire::TokenLogprob> logprobs,
                            std::optional<FinishReason> finish);

  bool finished() const { return finished_; }
  int tokens() const { return tokens_; }
  int reasoning_tokens() const { return parser_.reasoning_tokens(); }

 private:
  const ReplyRules& rules_;
  ReplyParser parser_;
  int tokens_ = 0;
  bool finished_ = false;
};

// `prefix` and 24 random hex digits.
std::string RandomId(std::string_view prefix);

}  // namespace mekong::coordinator
