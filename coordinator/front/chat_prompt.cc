#include "coordinator/front/chat_prompt.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "coordinator/front/field_error.h"
#include "coordinator/front/json_fields.h"
#include "coordinator/media/options.h"

namespace mekong::coordinator {
namespace {

using Json = nlohmann::ordered_json;
using ToolChoice = ReplyDemands::ToolChoice;

constexpr int kMaxMessages = 65536;

Json PartsOf(const v1::Message& message) {
  Json parts = Json::array();
  size_t done = 0;
  const auto add_text = [&](size_t end) {
    if (end > done) parts.push_back({{"type", "text"}, {"text", message.content().substr(done, end - done)}});
    done = end;
  };
  for (const v1::Attachment& attachment : message.attachments()) {
    add_text(attachment.offset());
    parts.emplace_back()["type"] = attachment.has_image() ? "image" : "video";
  }
  add_text(message.content().size());
  return parts;
}

Json ToJson(const v1::Message& message) {
  Json json = Json::object();
  json["role"] = message.role();
  json["content"] = message.attachments().empty() ? Json(message.content()) : PartsOf(message);
  if (!message.reasoning().empty()) json["reasoning_content"] = message.reasoning();
  if (!message.tool_call_id().empty()) json["tool_call_id"] = message.tool_call_id();
  for (const v1::ToolCall& call : message.tool_calls()) {
    Json& entry = json["tool_calls"].emplace_back();
    entry["id"] = call.id();
    entry["type"] = "function";
    entry["function"]["name"] = call.name();
    entry["function"]["arguments"] = call.arguments().empty() ? "{}" : call.arguments();
  }
  return json;
}

// Null if there are none. Templates print these, so the keys are in the order that clients write them in.
absl::StatusOr<Json> ToolsOf(const v1::Chat& chat) {
  Json tools;
  for (const v1::Tool& tool : chat.tools()) {
    const std::string field = absl::StrCat("tools[", tools.size(), "].parameters");
    Json& entry = tools.emplace_back();
    entry["type"] = "function";
    Json& function = entry["function"];
    function["name"] = tool.name();
    if (!tool.description().empty()) function["description"] = tool.description();
    if (!tool.parameters().empty()) {
      ABSL_ASSIGN_OR_RETURN(function["parameters"], ParseJsonObject(field, tool.parameters()));
    }
    if (tool.has_strict()) function["strict"] = tool.strict();
  }
  return tools;
}

// OpenAI's levels, as the nearest that the family's templates know.
absl::StatusOr<std::string_view> TemplateEffort(std::string_view effort) {
  if (effort == "minimal" || effort == "low") return "low";
  if (effort == "medium") return "medium";
  if (effort == "high" || effort == "xhigh") return "xhigh";
  return FieldError("reasoning_effort", "must be none, minimal, low, medium, high or xhigh");
}

absl::StatusOr<Json> VariablesOf(const v1::Chat& chat) {
  Json variables = Json::object();
  if (!chat.template_kwargs().empty()) {
    ABSL_ASSIGN_OR_RETURN(variables, ParseJsonObject("template_kwargs", chat.template_kwargs()));
  }
  if (chat.has_enable_thinking()) variables["enable_thinking"] = chat.enable_thinking();
  if (!chat.reasoning_effort().empty()) {
    const bool thinks = chat.reasoning_effort() != "none";
    if (!variables.contains("enable_thinking")) variables["enable_thinking"] = thinks;
    if (thinks) {
      ABSL_ASSIGN_OR_RETURN(variables["reasoning_effort"], TemplateEffort(chat.reasoning_effort()));
    }
  }
  return variables;
}

absl::StatusOr<ToolChoice> ToolChoiceOf(const v1::Chat& chat) {
  const std::string& choice = chat.tool_choice();
  if (!choice.empty() && choice != "auto" && choice != "none" && choice != "required") {
    return FieldError("tool_choice", "must be auto, none or required");
  }
  if (!chat.required_tool().empty()) {
    if (choice == "none") return FieldError("tool_choice", "is none, but required_tool is set");
    return ToolChoice::kNamed;
  }
  if (choice == "required") return ToolChoice::kRequired;
  return choice == "none" ? ToolChoice::kNone : ToolChoice::kAuto;
}

decltype(ReplyDemands::content) ContentOf(const v1::Format& format) {
  if (format.json_object()) return ReplyDemands::JsonObject{};
  if (format.has_json_schema()) return ReplyDemands::JsonSchema{format.json_schema()};
  if (format.has_regex()) return ReplyDemands::Regex{format.regex()};
  if (format.has_choice()) {
    return ReplyDemands::Choice{{format.choice().values().begin(), format.choice().values().end()}};
  }
  return {};
}

}  // namespace

absl::Status CheckAttachments(const v1::Chat& chat, bool model_takes_them) {
  int count = 0;
  for (int i = 0; i < chat.messages_size(); ++i) {
    const v1::Message& message = chat.messages(i);
    const auto& attachments = message.attachments();
    if (attachments.empty()) continue;
    const std::string field = absl::StrCat("messages[", i, "]");
    if (!model_takes_them) {
      return FieldError(
          field, "has an image or a video, but this server reads only text: its model has no ",
          "vision tower (a GGUF model's comes from --mmproj), or it was started with --text-only");
    }
    if (message.role() == "system" || message.role() == "developer") {
      return FieldError(field, "a system message cannot have images or videos");
    }
    if (!std::ranges::is_sorted(attachments, {}, &v1::Attachment::offset) ||
        attachments.begin()->offset() < 0 || attachments.rbegin()->offset() > message.content().size()) {
      return FieldError(field, "its attachments' offsets must be in order, and within the content");
    }
    count += attachments.size();
  }
  if (count <= kMaxAttachments) return absl::OkStatus();
  return FieldError("messages", "have ", count, " images and videos, and the limit is ", kMaxAttachments);
}

absl::StatusOr<ChatPrompt> RenderChat(const v1::Chat& chat, const ChatTemplate& chat_template) {
  if (chat.messages().empty() || chat.messages_size() > kMaxMessages) {
    return FieldError("messages", "must have from 1 to ", kMaxMessages, " entries");
  }
  Json messages = Json::array();
  for (const v1::Message& message : chat.messages()) messages.push_back(ToJson(message));
  ABSL_ASSIGN_OR_RETURN(const Json tools, ToolsOf(chat));
  ABSL_ASSIGN_OR_RETURN(const Json variables, VariablesOf(chat));
  ChatEnding ending = chat.no_generation_prompt() ? ChatEnding::kNone : ChatEnding::kNewReply;
  if (chat.continue_final_message()) ending = ChatEnding::kContinueMessage;
  return chat_template.Render(messages, tools, variables, ending);
}

bool NeedsGrammar(const v1::GenerateRequest& request) {
  const v1::Chat& chat = request.chat();
  const bool strict = chat.tool_choice() != "none" && std::ranges::any_of(chat.tools(), &v1::Tool::strict);
  return strict || chat.tool_choice() == "required" || !chat.required_tool().empty() ||
         request.format().kind_case() != v1::Format::KIND_NOT_SET;
}

absl::StatusOr<ReplyDemands> DemandsOf(const v1::GenerateRequest& request) {
  const v1::Chat& chat = request.chat();
  ReplyDemands demands;
  demands.content = ContentOf(request.format());
  ABSL_ASSIGN_OR_RETURN(demands.tool_choice, ToolChoiceOf(chat));
  demands.tool_name = chat.required_tool();
  demands.parallel_tool_calls = !chat.has_parallel_tool_calls() || chat.parallel_tool_calls();
  if (chat.has_thinking_budget()) demands.thinking_budget = chat.thinking_budget();

  // Once such a reply is complete, only an end token can follow.
  const bool limits_calls =
      !chat.tools().empty() && demands.tool_choice != ToolChoice::kNone && !demands.parallel_tool_calls;
  if (limits_calls || NeedsGrammar(request)) {
    constexpr std::string_view kCause =
        "cannot be combined with structured output, or with tool calls that are forced, strict or single";
    if (request.sampling().ignore_eos()) return FieldError("ignore_eos", kCause);
    if (request.sampling().min_tokens() > 0) return FieldError("min_tokens", kCause);
  }
  return demands;
}

}  // namespace mekong::coordinator
