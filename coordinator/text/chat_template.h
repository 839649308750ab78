// A conversation in, the prompt's tokens out, by the checkpoint's own template.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/text/reply_format.h"
#include "coordinator/text/tokenizer.h"

namespace mekong::coordinator {
namespace jinja {
class Template;
}

enum class ChatEnding {
  kNewReply,         // add_generation_prompt
  kContinueMessage,  // continue_final_message
  kNone,
};

struct ChatPrompt {
  std::vector<int32_t> tokens;
  // Rising positions at which later prompts are likely to leave this one: after the system prompt and tools,
  // before the first reply to the last question (whose reasoning the next question drops), and before the
  // reply being asked for.
  std::vector<int32_t> forks;
  ReplyFormat reply;
};

// Any thread may call its methods.
class ChatTemplate {
 public:
  // `tokenizer` must outlive it. A checkpoint with no template loads, and Render then says so.
  static absl::StatusOr<std::unique_ptr<ChatTemplate>> Load(const Tokenizer& tokenizer);
  ~ChatTemplate();

  // `messages` and `tools` are as in OpenAI's API, unchecked; a call's arguments may be an object or a string
  // that holds one. `variables` are further ones for the template, such as enable_thinking. `tools` and
  // `variables` may be null. Errors are INVALID_ARGUMENT, and name the field.
  absl::StatusOr<ChatPrompt> Render(const nlohmann::ordered_json& messages,
                                    const nlohmann::ordered_json& tools,
                                    const nlohmann::ordered_json& variables,
                                    ChatEnding ending = ChatEnding::kNewReply) const;

 private:
  explicit ChatTemplate(const Tokenizer& tokenizer);

  absl::StatusOr<SourcedText> RenderText(const nlohmann::ordered_json& messages,
                                         const nlohmann::ordered_json& tools,
                                         const nlohmann::ordered_json& variables, ChatEnding ending) const;

  const Tokenizer& tokenizer_;
  std::unique_ptr<const jinja::Template> template_;  // or null
  bool takes_late_system_ = true;
};

}  // namespace mekong::coordinator
