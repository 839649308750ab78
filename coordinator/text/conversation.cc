#include "coordinator/text/conversation.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "coordinator/text/json.h"
#include "coordinator/text/utf8.h"

namespace mekong::coordinator {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::Value;
using jinja::Word;
using Json = nlohmann::ordered_json;

constexpr size_t kMaxToolName = 256;

// The readers throw what values throw when they grow too large, and Read puts the field's name in front.
[[noreturn]] void Refuse(const auto&... words) { throw jinja::Error(absl::StrCat(words...)); }

template <typename Reader>
absl::StatusOr<std::invoke_result_t<Reader, std::string&>> Read(std::string field, const Reader& reader) {
  try {
    return reader(field);
  } catch (const jinja::Error& error) {
    return absl::InvalidArgumentError(absl::StrCat(field, ": ", error.what()));
  }
}

const std::string& StringOf(const Json& json, std::string_view name) {
  if (!json.is_string()) Refuse(name, " must be a string");
  if (!IsValidUtf8(json.get_ref<const std::string&>())) Refuse(name, " is not valid UTF-8");
  return json.get_ref<const std::string&>();
}

Value ToValue(const Json& json, int depth = 0) {
  if (depth > kMaxJsonDepth) Refuse("nested deeper than ", kMaxJsonDepth);
  if (json.is_string()) return {StringOf(json, "a string"), Source::kUser};
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float() || (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX))
    return json.get<double>();
  if (json.is_number()) return json.get<int64_t>();
  if (json.is_array()) {
    List list;
    for (const Json& item : json) list.push_back(ToValue(item, depth + 1));
    return list;
  }
  if (!json.is_object()) return Value::None{};
  Dict dict;
  for (const auto& [key, item] : json.items())
    dict.emplace_back(Value(ToValidUtf8(key), Source::kUser), ToValue(item, depth + 1));
  return dict;
}

std::string_view RoleOf(const Json& message) {
  const std::string& role = StringOf(Member(message, "role"), "role");
  if (role == "developer") return "system";
  if (role != "system" && role != "user" && role != "assistant" && role != "tool") {
    Refuse("role must be system, developer, user, assistant or tool");
  }
  return role;
}

const std::string& TextOf(const Json& part) {
  const std::string& type = StringOf(Member(part, "type"), "a content part's type");
  if (type != "text" && type != "refusal")
    Refuse("content parts of type ", ToValidUtf8(type.substr(0, 40)), " are not supported");
  return StringOf(Member(part, type), "a content part's text");
}

std::string ContentOf(const Json& message) {
  const Json& content = Member(message, "content");
  if (content.is_null()) return "";
  if (!content.is_array()) return StringOf(content, "content");
  std::string text;
  for (const Json& part : content) text += TextOf(part);
  return text;
}

bool IsMedium(const Json& part) { return Member(part, "type") == "image" || Member(part, "type") == "video"; }

bool HasMedia(const Json& message) {
  const Json& content = Member(message, "content");
  return content.is_array() && std::ranges::any_of(content, IsMedium);
}

Source SourceOf(std::string_view role) {
  return role == "system" || role == "assistant" ? Source::kApplication : Source::kUser;
}

// The template itself writes what stands for an image or a video.
Value PartsOf(const Json& message, Source source, std::string_view suffix) {
  const auto text_part = [&](std::string_view text) {
    return Dict{{Word("type"), Word("text")}, {Word("text"), {text, source}}};
  };
  List parts;
  for (const Json& part : Member(message, "content")) {
    parts.emplace_back(IsMedium(part) ? Dict{{Word("type"), ToValue(Member(part, "type"))}}
                                      : text_part(TextOf(part)));
  }
  if (!suffix.empty()) parts.emplace_back(text_part(suffix));
  return parts;
}

Value ArgumentsOf(const Json& function) {
  const Json& given = Member(function, "arguments");
  if (given.is_object()) return ToValue(given);
  if (given.is_null() || StringOf(given, "a tool call's arguments").empty()) return Dict();
  const absl::StatusOr<Json> parsed = ParseJson(given.get_ref<const std::string&>());
  if (!parsed.ok()) Refuse("a tool call's arguments: ", parsed.status().message());
  if (!parsed->is_object()) Refuse("a tool call's arguments must be a JSON object");
  return ToValue(*parsed);
}

Value ReadCalls(const Json& calls) {
  if (!calls.is_array()) Refuse("tool_calls must be a list");
  List list;
  for (const Json& call : calls) {
    const Json& function = Member(call, "function");
    const Value name(StringOf(Member(function, "name"), "a tool call's function.name"), Source::kUser);
    list.emplace_back(
        Dict{{Word("id"), ToValue(Member(call, "id"))},
             {Word("type"), Word("function")},
             {Word("function"), Dict{{Word("name"), name}, {Word("arguments"), ArgumentsOf(function)}}}});
  }
  return list;
}

Value ReadMessage(const Json& message, std::string_view role, Value content) {
  Dict dict = {{Word("role"), Word(role)}, {Word("content"), std::move(content)}};
  for (const std::string_view key : {"reasoning", "reasoning_content"}) {
    const Json& text = Member(message, key);
    if (!text.is_null()) Assign(dict, Word("reasoning_content"), {StringOf(text, key), Source::kUser});
  }
  for (const std::string_view key : {"name", "tool_call_id"}) {
    if (const Json& text = Member(message, key); !text.is_null())
      Assign(dict, Word(key), {StringOf(text, key), Source::kUser});
  }
  if (const Json& calls = Member(message, "tool_calls"); !calls.empty())
    Assign(dict, Word("tool_calls"), ReadCalls(calls));
  return dict;
}

// A name must be able to stand in either syntax of a call, unescaped.
void CheckTool(const Json& tool) {
  const Json& type = Member(tool, "type");
  if (!type.is_null() && type != "function") Refuse("type must be function");
  const Json& function = Member(tool, "function");
  const std::string& name = StringOf(Member(function, "name"), "function.name");
  const auto unfit = [](char c) {
    return absl::ascii_iscntrl(c) || c == '<' || c == '>' || c == '"' || c == '\\';
  };
  if (name.empty() || name.size() > kMaxToolName || std::ranges::any_of(name, unfit)) {
    Refuse("function.name must have 1 to ", kMaxToolName,
           R"( bytes, and no <, >, ", \ or control character)");
  }
  const Json& parameters = Member(function, "parameters");
  if (!parameters.is_null() && !parameters.is_object()) Refuse("function.parameters must be an object");
}

}  // namespace

absl::StatusOr<Value> ReadMessages(const Json& messages, const MessageOptions& options) {
  return Read("messages", [&](std::string& field) -> Value {
    if (!messages.is_array() || messages.empty()) Refuse("must be a list that is not empty");
    List list;
    std::string content;
    for (size_t i = 0; i < messages.size(); ++i) {
      field = absl::StrCat("messages[", i, "]");
      const bool last = i + 1 == messages.size();
      std::string_view role = RoleOf(messages[i]);
      const std::string_view suffix = last ? options.final_suffix : "";
      if (role != "system" && HasMedia(messages[i])) {
        list.push_back(ReadMessage(messages[i], role, PartsOf(messages[i], SourceOf(role), suffix)));
        continue;
      }
      absl::StrAppend(&content, ContentOf(messages[i]), suffix);
      if (role == "system" && list.empty() && !last) {
        const Json& next_role = Member(messages[i + 1], "role");
        if (next_role == "system" || next_role == "developer") {
          content += "\n\n";
          continue;
        }
      }
      if (role == "system" && !list.empty() && !options.takes_late_system) role = "user";
      list.push_back(ReadMessage(messages[i], role, {std::exchange(content, {}), SourceOf(role)}));
    }
    field = "messages";
    return list;
  });
}

absl::StatusOr<Value> ReadTools(const Json& tools) {
  return Read("tools", [&](std::string& field) -> Value {
    if (tools.empty()) return Value::None{};
    if (!tools.is_array()) Refuse("must be a list");
    for (size_t i = 0; i < tools.size(); ++i) {
      field = absl::StrCat("tools[", i, "]");
      CheckTool(tools[i]);
    }
    field = "tools";
    return ToValue(tools);
  });
}

absl::StatusOr<Dict> ReadVariables(const Json& variables) {
  return Read("chat_template_kwargs", [&](std::string&) -> Dict {
    if (variables.is_null()) return {};
    if (!variables.is_object()) Refuse("must be an object");
    for (const std::string_view name : {"messages", "tools", "add_generation_prompt"}) {
      if (variables.contains(name)) Refuse("cannot set ", name);
    }
    // Templates test these with `is true`, so the string "false" would be silently ignored.
    for (const std::string_view name : {"enable_thinking", "preserve_thinking"}) {
      const Json& flag = Member(variables, name);
      if (!flag.is_null() && !flag.is_boolean()) Refuse(name, " must be true or false");
    }
    Dict dict = ToValue(variables).Entries();
    std::erase_if(dict, [](const auto& entry) { return !entry.second.given(); });
    return dict;
  });
}

}  // namespace mekong::coordinator
