// The input is a model's reply, after a byte that picks its format.
#include <nlohmann/json.hpp>

#include "absl/log/check.h"
#include "coordinator/text/json.h"
#include "coordinator/text/reply_parser.h"

namespace mekong::coordinator {
namespace {

constexpr std::string_view kTools = R"([{"function": {"name": "f", "parameters": {"properties": {
    "s": {"type": "string"}, "n": {"type": "integer"}, "o": {"type": ["string", "null"]}, "r": {"$ref": "#"}}}}}])";

// Bytes 1 to 4 stand for the tags, and any other for its own token.
std::vector<int32_t> Tokens(const Tokenizer& tokenizer, std::string_view text) {
  constexpr std::string_view kTags[] = {"<think>", "</think>", "<tool_call>", "</tool_call>"};
  std::vector<int32_t> tokens;
  for (const uint8_t byte : text) {
    tokens.push_back(byte >= 1 && byte <= 4 ? *tokenizer.files().FindAdded(kTags[byte - 1])
                                            : tokenizer.files().byte_tokens[byte]);
  }
  return tokens;
}

void Check(char choices, std::string_view text) {
  static const auto kTokenizer = *Tokenizer::Load("demo/model");
  static const auto kToolList = std::make_shared<nlohmann::ordered_json>(*ParseJson(kTools));
  const CallSyntax syntax = choices & 1 ? CallSyntax::kJson : CallSyntax::kXml;
  ReplyParser parser(*kTokenizer,
                     {.may_reason = true,
                      .starts_in_reasoning = (choices & 2) != 0,
                      .call_syntax = syntax,
                      .tools = kToolList},
                     {{"abab", "é"}});
  std::vector<std::string> arguments;
  const auto take = [&](const ReplyDelta& delta) {
    CHECK(IsValidUtf8(delta.reasoning) && IsValidUtf8(delta.content));
    for (const ToolCallDelta& call : delta.tool_calls) {
      if (!call.name.empty()) arguments.emplace_back();
      CHECK(call.index + 1 == std::ssize(arguments) && IsValidUtf8(call.name) && IsValidUtf8(call.arguments));
      arguments.back() += call.arguments;
    }
  };
  ReplyDelta delta;
  for (const int32_t token : Tokens(*kTokenizer, text)) {
    parser.Push(token, delta);
    take(std::exchange(delta, {}));
  }
  parser.Finish(delta);
  take(delta);
  // Only the last call can have been cut short.
  for (size_t i = 0; syntax == CallSyntax::kXml && i + 1 < arguments.size(); ++i) {
    CHECK(nlohmann::ordered_json::accept(arguments[i])) << arguments[i];
  }
}

}  // namespace
}  // namespace mekong::coordinator

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  if (size > 0) mekong::coordinator::Check(data[0], {data + 1, size - 1});
  return 0;
}
