// Our own API's messages, as OpenAI's responses. The JSON is written straight to text, since this runs for
// every token.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/front/openai_request.h"
#include "coordinator/text/tokenizer.h"
#include "proto/inference.pb.h"

namespace mekong::coordinator {

// A JSON string. `text` is valid UTF-8.
std::string Quote(std::string_view text);
// A token's text, or "bytes:\xe2\x80" where it is only part of a character.
std::string TokenName(const Tokenizer& tokenizer, int32_t id);

class OpenAiWriter {
 public:
  // `tokenizer` must outlive it.
  OpenAiWriter(const OpenAiRequest& request, std::string_view model, const Tokenizer& tokenizer);

  // Takes the next message of one of the request's prompts. Appends to `events` if the reply is streamed.
  void Add(int prompt, const v1::GenerateResponse& message, std::string& events);
  // After the last message: the closing events, or else the whole response.
  std::string Finish();

 private:
  // Each string is the inside of a JSON array.
  struct Logprobs {
    std::string entries;  // a chat has only these; in a completion they are the alternatives
    std::string tokens, values, offsets;
  };

  // What has not been written yet.
  struct Choice {
    bool started = false;
    bool announced = false;  // a chunk has been sent
    std::string text, reasoning;
    std::vector<v1::ToolCall> calls;
    Logprobs logprobs;
    int64_t offset = 0;  // characters of the tokens so far
    std::string token_ids;
    std::string finish_reason;
  };

  struct Prompt {
    std::string echo;
    std::string token_ids;
    std::string logprobs = "null";  // vLLM's list, which starts so
    std::vector<Choice> choices;
  };

  std::string Name(int32_t id) const;
  std::string ChatLogprob(int32_t id, float logprob) const;
  void AddLogprob(const v1::TokenLogprob& logprob, Choice& choice) const;
  void AddCompletionToken(int32_t id, std::string_view value, std::string_view top, Choice& choice) const;
  std::string RankedLogprobs(const v1::TokenLogprob& logprob) const;
  void AddPromptPart(const v1::GenerateResponse& message, Prompt& prompt);
  void AddReplyPart(const v1::GenerateResponse& message, Choice& choice);

  std::string PromptMembers(const Prompt& prompt) const;
  std::string ClosingMembers(Choice& choice) const;
  std::vector<std::string> ChatDeltas(Choice& choice) const;
  void Stream(int index, const Prompt& prompt, Choice& choice, std::string& events) const;
  std::string WholeChoice(int index, const Prompt& prompt, Choice& choice) const;
  std::string UsageMember() const;

  const OpenAiOptions options_;
  const Tokenizer& tokenizer_;
  std::string opening_;  // up to the inside of "choices"
  std::vector<Prompt> prompts_;
  v1::Usage usage_;
};

}  // namespace mekong::coordinator
