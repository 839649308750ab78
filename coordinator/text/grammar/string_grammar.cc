#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "checkpoint/grammar_vocabulary.h"
#include "coordinator/text/grammar/refusal.h"
#include "coordinator/text/grammar/scalar_grammar.h"
#include "coordinator/text/grammar/schema_algebra.h"
#include "coordinator/text/utf8.h"

namespace mekong::coordinator::grammar {
namespace {

// A minimum length up to this is spelled out, character by character.
constexpr int kMaxSpelledLength = 4;

constexpr std::string_view kDate =
    R"([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))"
    R"(|([1-9]\d(0[48]|[2468][048]|[13579][26])|2000)-02-29)";
constexpr std::string_view kTime =
    R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
constexpr std::string_view kHost = R"(([A-Za-z0-9]+(-[A-Za-z0-9]+)*\.)+[A-Za-z]{2,})";

// Each takes in the usual values of its format, and no invalid one. Other formats are annotations.
std::string FormatPattern(const Json& format) {
  if (format == "date") return std::string(kDate);
  if (format == "time") return std::string(kTime);
  if (format == "date-time") return absl::StrCat("(", kDate, ")T", kTime);
  if (format == "duration")
    return R"(P(\d{1,4}[YMWD]|(\d{1,4}D)?T(\d{1,4}H(\d\d?M(\d\d?S)?)?|\d{1,4}M(\d\d?S)?|\d{1,6}S)))";
  if (format == "hostname") return std::string(kHost);
  if (format == "email") return absl::StrCat(R"([\w+-]+(\.[\w+-]+)*@)", kHost);
  if (format == "ipv4") return R"(((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)\.){3}(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  if (format == "ipv6") return "([0-9a-f]{1,4}:){7}[0-9a-f]{1,4}|([0-9a-f]{1,4}:){1,4}(:[0-9a-f]{1,4}){1,3}";
  if (format == "uuid") return "[0-9a-f]{8}-[0-9a-f]{4}-[1-8][0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}";
  if (format == "uri") return R"(https?://[a-z0-9][\w.~:/?#@!$&'()*+,;=%-]*)";
  return "";
}

// These two look ahead, so each is replaced by a pattern for most of what it matches.
std::string WithoutLookahead(const std::string& pattern) {
  constexpr std::string_view kZodEmail =
      R"(^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$)";
  constexpr std::string_view kPydanticDecimal = R"(^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$)";
  if (pattern == kZodEmail) return absl::StrCat("^", FormatPattern("email"), "$");
  return pattern == kPydanticDecimal ? R"(^-?\d+(\.\d+)?$)" : pattern;
}

// Nothing if the schema has neither a pattern nor a known format.
std::optional<Sequence> ShapeOf(const Json& schema) {
  if (const Json& pattern = Member(schema, "pattern"); !pattern.is_null()) {
    try {
      if (!pattern.is_string()) Refuse("it must be a string");
      return ParseRegex(WithoutLookahead(pattern), Match::kAnywhere);
    } catch (const std::invalid_argument& error) {
      Refuse("`pattern` ", pattern.dump().substr(0, 100), ": ", error.what());
    }
  }
  const std::string format = FormatPattern(Member(schema, "format"));
  return format.empty() ? std::nullopt : std::optional(ParseRegex(format, Match::kWhole));
}

const CharacterSet& TagBytes() {
  static const CharacterSet kSet =
      CharacterSet::Of(std::string{checkpoint::kCallByte, checkpoint::kEndCallByte});
  return kSet;
}

// The characters that cannot stand for themselves in a string.
CharacterSet Reserved(Spelling spelling) {
  return spelling == Spelling::kJson ? CharacterSet({{0, 0x1F}}) | CharacterSet::Of("\"\\")
                                     : TagBytes() | CharacterSet::Of("<");
}

std::string ClassOf(const CharacterSet& set) {
  const auto spell = [](int32_t c) {
    if (c < 0x80 && !absl::ascii_isalnum(c)) return absl::StrFormat("\\u%04x", c);
    std::string character;
    AppendCodePoint(c, character);
    return character;
  };
  if (set.empty()) Refuse("a class of characters in the pattern is empty");
  std::string text = "[";
  for (const auto& [low, high] : set.ranges())
    absl::StrAppend(&text, spell(low), low == high ? "" : "-" + spell(high));
  return text + "]";
}

// A regular expression for one character of a set, as it is spelled.
using Speller = std::string (*)(const CharacterSet&);

std::string SpellBare(const CharacterSet& set) { return ClassOf(set - TagBytes()); }

// Only a pattern that asks for < gets one, lest the value spell its own end.
std::string SpellInParameter(const CharacterSet& set) {
  const CharacterSet safe = set - Reserved(Spelling::kParameter);
  return safe.empty() ? SpellBare(set) : ClassOf(safe);
}

std::string SpellInJson(const CharacterSet& set) {
  constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t", kLetters = "\"\\bfnrt";
  std::string letters;
  for (size_t i = 0; i < kEscaped.size(); ++i) {
    if (!(set & CharacterSet::Of(kEscaped.substr(i, 1))).empty()) letters += kLetters[i];
  }
  const CharacterSet plain = set - Reserved(Spelling::kJson);
  if (letters.empty()) return ClassOf(plain);
  return absl::StrCat("(", plain.empty() ? "" : ClassOf(plain) + "|", R"(\\)",
                      ClassOf(CharacterSet::Of(letters)), ")");
}

std::string WriteRegex(const Sequence& sequence, Speller spell) {
  std::string text;
  for (const Piece& piece : sequence) {
    std::vector<std::string> alternatives;
    for (const Sequence& alternative : piece.alternatives)
      alternatives.push_back(WriteRegex(alternative, spell));
    absl::StrAppend(&text,
                    piece.is_group() ? "(" + absl::StrJoin(alternatives, "|") + ")" : spell(piece.characters),
                    Quantifier(piece.repeats));
  }
  return text;
}

std::string Closer(Spelling spelling) { return Literal(spelling == Spelling::kJson ? "\"" : kParameterEnd); }

// xgrammar counts a long run of characters quickly only if they are of one class, and the byte after them is
// not. So a counted run that ends a string goes without the characters that need escaping.
std::string ShapedString(Sequence shape, Spelling spelling, Rules& rules) {
  std::string run;
  if (!shape.empty() && !shape.back().is_group()) {
    const auto [min, max] = shape.back().repeats;
    const CharacterSet plain = shape.back().characters - Reserved(spelling) - CharacterSet::Of("\n");
    if ((max < kUnbounded ? max : min) > kMaxSpelledLength && !plain.empty()) {
      run = ClassOf(plain) + Quantifier(shape.back().repeats);
      shape.pop_back();
    }
  }
  const std::string head = WriteRegex(shape, spelling == Spelling::kJson ? SpellInJson : SpellInParameter);
  if (spelling == Spelling::kJson && run.empty()) return rules.Regex(absl::StrCat("\"", head, "\""));
  const std::string opener = spelling == Spelling::kJson ? Literal("\"") : "";
  return rules.Add(Seq(opener, head.empty() ? "" : rules.Regex(head), run, Closer(spelling)));
}

// The rest of a string, with its end.
std::string FreeString(Spelling spelling, Rules& rules) {
  if (spelling == Spelling::kParameter) return Seq(FreeText("</parameter>", rules), Closer(spelling));
  // \u may not name half of a surrogate pair. The assertion spares the matcher the tokens that run on past
  // the quote.
  const std::string rest =
      absl::StrCat("(", ClassOf(~Reserved(spelling)),
                   R"(|\\(["\\/bfnrt]|u([0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}))*")");
  return rules.Add(absl::StrCat("Regex(", Literal(rest), R"() (=[,:}\]\n]))"));
}

}  // namespace

std::string StringGrammar(const Json& schema, Spelling spelling, Rules& rules) {
  const Counts length = CountsOf(schema, "minLength", "maxLength");
  if (std::optional<Sequence> shape = ShapeOf(schema)) {
    if (!LimitLength(*shape, length))
      Refuse("`minLength` and `maxLength` cannot be enforced together with this pattern or format");
    return ShapedString(*shape, spelling, rules);
  }
  const std::string plain = ClassOf(~Reserved(spelling));
  if (length.max == kUnbounded && length.min <= kMaxSpelledLength) {
    std::string start = spelling == Spelling::kJson ? Literal("\"") : "";
    for (int i = 0; i < length.min; ++i) start = Seq(start, plain);
    return Seq(start, FreeString(spelling, rules));
  }
  if (spelling == Spelling::kParameter && length.min < length.max) {
    // To allow several lines, the line break before the end tag is counted with the value, and is optional.
    return rules.Add(Seq(plain + Quantifier({length.min + 1, length.max}), Literal(kParameterEnd.substr(1))));
  }
  return ShapedString({{.characters = ~CharacterSet(), .repeats = length}}, spelling, rules);
}

std::string RegexGrammar(std::string_view pattern, Rules& rules) {
  const std::string regex = WriteRegex(ParseRegex(pattern, Match::kWhole), SpellBare);
  return regex.empty() ? std::string(kEmpty) : rules.Regex(regex);
}

std::string FreeText(std::string_view excluded, Rules& rules) {
  return rules.Add(absl::StrCat(
      "TagDispatch(loop_after_dispatch=false, excludes=(", Literal({&checkpoint::kCallByte, 1}), ", ",
      Literal({&checkpoint::kEndCallByte, 1}), excluded.empty() ? "" : ", " + Literal(excluded), "))"));
}

}  // namespace mekong::coordinator::grammar
