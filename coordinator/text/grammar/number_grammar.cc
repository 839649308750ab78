#include <cpp/json_schema_converter.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "coordinator/text/grammar/refusal.h"
#include "coordinator/text/grammar/scalar_grammar.h"
#include "coordinator/text/grammar/schema_algebra.h"

namespace mekong::coordinator::grammar {
namespace {

// Without limits on the digits, a weak model may never stop writing them.
constexpr std::string_view kInteger = "0|-?[1-9][0-9]{0,18}";
constexpr std::string_view kNumber = R"(-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,20})?([eE][+-]?[0-9]{1,2})?)";
constexpr int64_t kLargest = 999'999'999'999'999'999;
constexpr int64_t kMaxListedMultiples = 1024;
constexpr int64_t kMaxDivisor = 100;  // of more multiples than that

// long double holds every 64-bit integer.
struct Bound {
  std::optional<long double> value;
  bool exclusive = false;
};

std::optional<long double> NumberOf(const Json& schema, std::string_view keyword) {
  const Json& number = Member(schema, keyword);
  if (!number.is_null() && !number.is_number()) Refuse("`", keyword, "` must be a number");
  return number.is_null() ? std::nullopt : std::optional(number.get<long double>());
}

// `sign` is that of the direction in which the bound is tighter.
Bound BoundOf(const Json& schema, std::string_view inclusive_keyword, std::string_view exclusive_keyword,
              int sign) {
  const std::optional<long double> inclusive = NumberOf(schema, inclusive_keyword),
                                   exclusive = NumberOf(schema, exclusive_keyword);
  if (exclusive && (!inclusive || sign * *exclusive >= sign * *inclusive)) return {exclusive, true};
  return {inclusive, false};
}

Bound Lower(const Json& schema) { return BoundOf(schema, "minimum", "exclusiveMinimum", 1); }
Bound Upper(const Json& schema) { return BoundOf(schema, "maximum", "exclusiveMaximum", -1); }

// The digits of a positive multiple: rule r takes what may follow digits that leave remainder r.
std::string PositiveMultiples(int64_t divisor, Rules& rules) {
  std::vector<std::string> names(divisor);
  for (std::string& name : names) name = rules.Reserve();
  const auto next_digits = [&](int64_t remainder, int first_digit) {
    std::vector<std::string> alternatives;
    for (int digit = first_digit; digit < 10; ++digit) {
      alternatives.push_back(Seq(Literal(absl::StrCat(digit)), names[(remainder * 10 + digit) % divisor]));
    }
    return absl::StrJoin(alternatives, " | ");
  };
  for (int64_t remainder = 0; remainder < divisor; ++remainder) {
    rules.Define(names[remainder], next_digits(remainder, 0) + (remainder == 0 ? R"( | "")" : ""));
  }
  return rules.Add(next_digits(0, 1));
}

std::string Multiples(long double given, int64_t low, int64_t high, Rules& rules) {
  if (given < 1 || given > kLargest || given != std::floor(given))
    Refuse("`multipleOf` can be enforced only for whole numbers");
  const auto divisor = static_cast<int64_t>(given);
  std::vector<std::string> alternatives;
  if ((high - low) / divisor < kMaxListedMultiples) {
    for (int64_t value = low / divisor * divisor; value <= high; value += divisor) {
      if (value >= low) alternatives.push_back(Literal(absl::StrCat(value)));
    }
    if (alternatives.empty()) Refuse("no number within the bounds meets `multipleOf`");
    return rules.AnyOf(alternatives);
  }
  if (divisor > kMaxDivisor || high < kLargest || low > divisor)
    Refuse("`multipleOf` cannot be enforced over such a range");
  alternatives.push_back(PositiveMultiples(divisor, rules));
  if (low <= 0) alternatives.push_back(Literal("0"));
  if (low == -kLargest) alternatives.push_back(Seq(Literal("-"), alternatives[0]));
  return rules.AnyOf(alternatives);
}

}  // namespace

std::string IntegerGrammar(const Json& schema, Rules& rules) {
  const Bound lower = Lower(schema), upper = Upper(schema);
  const std::optional<long double> divisor = NumberOf(schema, "multipleOf");
  if (!lower.value && !upper.value && !divisor) return RegexGrammar(kInteger, rules);
  long double low = -kLargest, high = kLargest;
  if (lower.value)
    low = std::max(low, lower.exclusive ? std::floor(*lower.value) + 1 : std::ceil(*lower.value));
  if (upper.value)
    high = std::min(high, upper.exclusive ? std::ceil(*upper.value) - 1 : std::floor(*upper.value));
  if (low > high) Refuse("no integer of up to 18 digits lies between `minimum` and `maximum`");
  if (divisor && *divisor != 1) return Multiples(*divisor, low, high, rules);
  return RegexGrammar(xgrammar::GenerateRangeRegex(low, high), rules);
}

std::string NumberGrammar(const Json& schema, Rules& rules) {
  if (schema.contains("multipleOf")) return IntegerGrammar(schema, rules);
  const Bound lower = Lower(schema), upper = Upper(schema);
  if (!lower.value && !upper.value) return RegexGrammar(kNumber, rules);
  const std::string regex =
      xgrammar::GenerateFloatRangeRegex(lower.value, upper.value, lower.exclusive, upper.exclusive);
  if (regex == "^()$") Refuse("no number of up to 6 decimals lies between `minimum` and `maximum`");
  return RegexGrammar(regex, rules);
}

}  // namespace mekong::coordinator::grammar
