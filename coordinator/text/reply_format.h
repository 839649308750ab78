#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>

namespace mekong::coordinator {

// What stands between <tool_call> and </tool_call>.
enum class CallSyntax {
  kXml,   // <function=NAME><parameter=KEY>VALUE</parameter></function>
  kJson,  // {"name": NAME, "arguments": {KEY: VALUE}}
};

// How a reply is to be read. The default suits a prompt that is not a chat: all of it is content.
struct ReplyFormat {
  bool keep_special = false;         // special tokens have their text
  bool may_reason = false;           // a reply that opens with <think> has reasoning
  bool starts_in_reasoning = false;  // the prompt has opened it already
  CallSyntax call_syntax = CallSyntax::kXml;
  // OpenAI's list, validated and not empty. Where this is null, a call's markup is content.
  std::shared_ptr<const nlohmann::ordered_json> tools;
};

}  // namespace mekong::coordinator
