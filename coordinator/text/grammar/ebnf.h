// xgrammar's notation for grammars. An expression is a string in it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "coordinator/text/grammar/regex.h"
#include "coordinator/text/json.h"

namespace mekong::coordinator::grammar {

inline constexpr std::string_view kEmpty = R"("")";

inline std::string Literal(std::string_view text) {
  std::string literal;
  AppendJsonString(text, literal);
  return literal;
}

inline std::string Seq(const auto& first, const auto&... rest) {
  return absl::StrCat(first, absl::StrCat(" ", rest)...);
}

inline std::string Quantifier(Counts counts) {
  if (counts == Counts{1, 1}) return "";
  if (counts == Counts{}) return "*";
  return absl::StrCat("{", counts.min, ",", counts.max < kUnbounded ? absl::StrCat(counts.max) : "", "}");
}

class Rules {
 public:
  // The name of a rule with this body.
  std::string Add(std::string_view body) {
    const auto [entry, is_new] = names_.try_emplace(body);
    if (is_new) Define(entry->second = Reserve(), body);
    return entry->second;
  }
  std::string AnyOf(const std::vector<std::string>& alternatives) {
    return alternatives.size() == 1 ? alternatives[0] : Add(absl::StrJoin(alternatives, " | "));
  }

  // For a rule that refers to itself.
  std::string Reserve() { return absl::StrCat("r", count_++); }
  // Only the first time that a name is defined counts.
  void Define(std::string_view name, std::string_view body) {
    if (defined_.emplace(name).second) absl::StrAppend(&text_, name, " ::= ", body, "\n");
  }

  const std::string& text() const { return text_; }

 private:
  absl::flat_hash_map<std::string, std::string> names_;
  absl::flat_hash_set<std::string> defined_;
  int count_ = 0;
  std::string text_;
};

}  // namespace mekong::coordinator::grammar
