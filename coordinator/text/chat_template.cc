#include "coordinator/text/chat_template.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "coordinator/text/conversation.h"
#include "coordinator/text/jinja/strings.h"
#include "coordinator/text/jinja/template.h"

namespace mekong::coordinator {
namespace {

using Json = nlohmann::ordered_json;

// Marks the end of a message that is to be continued. Its space tells whether the template trims content.
constexpr std::string_view kContinueHere = "CONTINUE_HERE ";

absl::StatusOr<SourcedText> CutAtMark(const SourcedText& text) {
  const std::string_view bytes = text.bytes();
  const size_t mark = bytes.rfind(kContinueHere.substr(0, kContinueHere.size() - 1));
  if (mark == std::string_view::npos) {
    return absl::InvalidArgumentError("continue_final_message: the chat template leaves that message out");
  }
  const bool trims = !bytes.substr(mark).starts_with(kContinueHere);
  return text.Slice(0, trims ? jinja::Strip(bytes.substr(0, mark), jinja::Ends::kRight).size() : mark);
}

// The turns of a prompt, each of which is <|im_start|>ROLE\n...
class Turns {
 public:
  Turns(const Tokenizer& tokenizer, std::span<const int32_t> tokens)
      : tokenizer_(tokenizer), tokens_(tokens) {
    const std::optional<int32_t> start = tokenizer.files().FindAdded("<|im_start|>");
    for (int32_t position = 0; position < std::ssize(tokens); ++position) {
      if (tokens[position] == start) starts_.push_back(position);
    }
  }

  std::span<const int32_t> Last() const { return tokens_.subspan(starts_.empty() ? 0 : starts_.back()); }

  std::vector<int32_t> Forks() const {
    if (starts_.size() < 2) return {};
    size_t answer = starts_.size() - 1;
    while (answer > 0 && !IsQuestion(answer - 1)) --answer;
    std::vector<int32_t> forks = {Opening(0).starts_with("system\n") ? starts_[1] : 0, starts_[answer],
                                  starts_.back()};
    std::erase(forks, 0);
    forks.erase(std::ranges::unique(forks).begin(), forks.end());
    return forks;
  }

 private:
  std::string Opening(size_t turn) const {
    constexpr size_t kEnoughTokens = 24;
    const std::span<const int32_t> rest = tokens_.subspan(starts_[turn] + 1);
    return tokenizer_.Decode(rest.first(std::min(rest.size(), kEnoughTokens)));
  }

  bool IsQuestion(size_t turn) const {
    const std::string opening = Opening(turn);
    return opening.starts_with("user\n") && !opening.starts_with("user\n<tool_response>");
  }

  const Tokenizer& tokenizer_;
  std::span<const int32_t> tokens_;
  std::vector<int32_t> starts_;
};

ReplyFormat FormatAfter(const checkpoint::TokenizerFiles& files, std::span<const int32_t> last_turn,
                        ChatEnding ending) {
  ReplyFormat format;
  format.call_syntax =
      absl::StrContains(files.chat_template, "<function=") ? CallSyntax::kXml : CallSyntax::kJson;
  const std::optional<int32_t> think = files.FindAdded("<think>"), end_think = files.FindAdded("</think>");
  if (!think || !end_think || ending == ChatEnding::kNone) return format;
  format.may_reason = ending == ChatEnding::kNewReply && absl::StrContains(files.chat_template, "<think>");
  for (const int32_t token : last_turn) {
    if (token == think || token == end_think) format.may_reason = format.starts_in_reasoning = token == think;
  }
  return format;
}

bool TakesTools(const checkpoint::TokenizerFiles& files) {
  return absl::StrContains(files.chat_template, "tools") && files.FindAdded("<tool_call>") &&
         files.FindAdded("</tool_call>");
}

}  // namespace

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}
ChatTemplate::~ChatTemplate() = default;

absl::StatusOr<std::unique_ptr<ChatTemplate>> ChatTemplate::Load(const Tokenizer& tokenizer) {
  std::unique_ptr<ChatTemplate> chat(new ChatTemplate(tokenizer));
  if (tokenizer.files().chat_template.empty()) return chat;
  ABSL_ASSIGN_OR_RETURN(jinja::Template parsed, jinja::Template::Parse(tokenizer.files().chat_template));
  chat->template_ = std::make_unique<jinja::Template>(std::move(parsed));

  // Some templates raise at a system message that is not the first, and some drop it.
  const Json probe = {{{"role", "user"}, {"content", "Hello"}},
                      {{"role", "system"}, {"content", "LATE_SYSTEM"}}};
  const absl::StatusOr<SourcedText> text = chat->RenderText(probe, {}, {}, ChatEnding::kNewReply);
  chat->takes_late_system_ = text.ok() && absl::StrContains(text->bytes(), "LATE_SYSTEM");
  return chat;
}

absl::StatusOr<SourcedText> ChatTemplate::RenderText(const Json& messages, const Json& tools,
                                                     const Json& variables, ChatEnding ending) const {
  const bool continues = ending == ChatEnding::kContinueMessage;
  ABSL_ASSIGN_OR_RETURN(jinja::Value message_list,
                        ReadMessages(messages, {takes_late_system_, continues ? kContinueHere : ""}));
  ABSL_ASSIGN_OR_RETURN(jinja::Value tool_list, ReadTools(tools));
  ABSL_ASSIGN_OR_RETURN(jinja::Dict all, ReadVariables(variables));
  all.emplace_back(jinja::Word("messages"), std::move(message_list));
  all.emplace_back(jinja::Word("tools"), std::move(tool_list));
  all.emplace_back(jinja::Word("add_generation_prompt"), ending == ChatEnding::kNewReply);
  for (const auto& [name, text] : tokenizer_.files().named_tokens)
    Assign(all, jinja::Word(name), jinja::Word(text));
  ABSL_ASSIGN_OR_RETURN(SourcedText text, template_->Render(all));
  return continues ? CutAtMark(text) : std::move(text);
}

absl::StatusOr<ChatPrompt> ChatTemplate::Render(const Json& messages, const Json& tools,
                                                const Json& variables, ChatEnding ending) const {
  if (!template_)
    return absl::InvalidArgumentError("messages: this model has no chat template; send a plain prompt");
  if (!tools.empty() && !TakesTools(tokenizer_.files())) {
    return absl::InvalidArgumentError("tools: this model's chat template has no tools");
  }
  ABSL_ASSIGN_OR_RETURN(const SourcedText text, RenderText(messages, tools, variables, ending));
  ChatPrompt prompt;
  ABSL_ASSIGN_OR_RETURN(prompt.tokens, tokenizer_.Encode(text));
  const Turns turns(tokenizer_, prompt.tokens);
  prompt.forks = turns.Forks();
  prompt.reply = FormatAfter(tokenizer_.files(), turns.Last(), ending);
  if (!tools.empty()) prompt.reply.tools = std::make_shared<const Json>(tools);
  return prompt;
}

}  // namespace mekong::coordinator
