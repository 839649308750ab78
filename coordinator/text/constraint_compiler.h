// Turns what a request demands of its reply into the Constraint that workers enforce.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "coordinator/text/reply_format.h"
#include "coordinator/text/tokenizer.h"

namespace mekong::wire {
class Constraint;
}

namespace mekong::coordinator {

struct ReplyDemands {
  struct JsonObject {};
  struct JsonSchema {
    std::string text;
  };
  struct Regex {
    std::string pattern;
  };
  struct Choice {
    std::vector<std::string> options;
  };
  enum class ToolChoice { kAuto, kNone, kRequired, kNamed };

  std::variant<std::monostate, JsonObject, JsonSchema, Regex, Choice> content;
  ToolChoice tool_choice = ToolChoice::kAuto;
  std::string tool_name;  // for kNamed
  bool parallel_tool_calls = true;
  std::optional<int> thinking_budget;  // tokens
};

// Any thread may call its methods.
class ConstraintCompiler {
 public:
  // `tokenizer` must outlive it.
  explicit ConstraintCompiler(const Tokenizer& tokenizer);
  ~ConstraintCompiler();

  // Sets `constraint`, or leaves it empty where nothing is demanded, and adjusts `format` to match. A new
  // grammar blocks the caller for some seconds at most; what cannot be enforced, or takes too much time or
  // memory, is INVALID_ARGUMENT. A finished reply is ended by one of Tokenizer::EndTokens().
  absl::Status Compile(const ReplyDemands& demands, ReplyFormat& format, wire::Constraint& constraint) const;

 private:
  class Cache;

  const Tokenizer& tokenizer_;
  std::unique_ptr<Cache> cache_;
};

}  // namespace mekong::coordinator
