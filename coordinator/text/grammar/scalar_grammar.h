// Expressions for strings and numbers.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "coordinator/text/grammar/ebnf.h"

namespace mekong::coordinator::grammar {

// How a value is written.
enum class Spelling {
  kBare,
  kJson,
  kParameter,  // in an XML call: as JSON, but a string is bare. The expression ends with kParameterEnd
};
inline constexpr std::string_view kParameterEnd = "\n</parameter>";

std::string StringGrammar(const nlohmann::ordered_json& schema, Spelling spelling, Rules& rules);
std::string IntegerGrammar(const nlohmann::ordered_json& schema, Rules& rules);
std::string NumberGrammar(const nlohmann::ordered_json& schema, Rules& rules);

// Bare text that matches `pattern` as a whole, and then `end`.
std::string RegexGrammar(std::string_view pattern, Rules& rules, std::string_view end = "");
// Any text that holds neither a control token nor `excluded`, if that is given.
std::string FreeText(std::string_view excluded, Rules& rules);

}  // namespace mekong::coordinator::grammar
