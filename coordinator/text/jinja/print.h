// Values as Python writes them. Only a plain string keeps its sources; the rest counts as a user's text.
#pragma once

#include <optional>
#include <string>

#include "coordinator/text/jinja/value.h"

namespace mekong::coordinator::jinja {

// Appends str(value).
void Print(const Value& value, SourcedText& out);
SourcedText ToText(const Value& value);

// The arguments of json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  std::optional<int> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool sort_keys = false;
};

std::string ToJson(const Value& value, const JsonStyle& style);

}  // namespace mekong::coordinator::jinja
