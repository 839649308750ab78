#include <nlohmann/json.hpp>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "checkpoint/tokenizer/grammar_codec.h"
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
std::optional<Sequence> ShapeOf(const Json& schema, Match match) {
  if (const Json& pattern = Member(schema, "pattern"); !pattern.is_null()) {
    try {
      if (!pattern.is_string()) Refuse("it must be a string");
      return ParseRegex(WithoutLookahead(pattern), match);
    } catch (const std::invalid_argument& error) {
      Refuse("`pattern` ", pattern.dump().substr(0, 100), ": ", error.what());
    }
  }
  const std::string format = FormatPattern(Member(schema, "format"));
  return format.empty() ? std::nullopt : std::optional(ParseRegex(format, Match::kWhole));
}

// The characters that cannot stand for themselves. Only a pattern that asks for < gets one in a parameter,
// lest the value spell its own end.
CharacterSet Reserved(Spelling spelling) {
  if (spelling == Spelling::kJson) return CharacterSet({{0, 0x1F}}) | CharacterSet::Of("\"\\");
  return CharacterSet::Of(checkpoint::kTokenBytes) |
         CharacterSet::Of(spelling == Spelling::kParameter ? "<" : "");
}

std::string_view Opener(Spelling spelling) { return spelling == Spelling::kJson ? "\"" : ""; }

std::string_view Closer(Spelling spelling) { return spelling == Spelling::kJson ? "\"" : kParameterEnd; }

std::string Ranges(const CharacterSet& set) {
  std::string text;
  const auto append = [&](int32_t c) {
    c < 0x80 ? void(absl::StrAppendFormat(&text, "\\u%04x", c)) : AppendCodePoint(c, text);
  };
  for (const auto& [low, high] : set.ranges()) {
    append(low);
    text += '-';
    append(high);
  }
  return text;
}

std::string ClassOf(const CharacterSet& set) {
  if (set.empty()) Refuse("a class of characters in the pattern is empty");
  return "[" + Ranges(set) + "]";
}

// xgrammar counts, rather than unrolls, a run of a negated class that a literal byte outside the class
// follows.
std::string CountedRun(const CharacterSet& set, Counts repeats, std::string_view literal) {
  return Seq(absl::StrCat("[^", Ranges(~set), R"(\ud800-\udfff])", Quantifier(repeats)), Literal(literal));
}

// Each place in an unrolled run costs a pass over the tokens that its class lets in.
bool IsWorthCounting(const Piece& piece) {
  constexpr int kLargeClass = 24, kLongRun = 128;
  const int64_t count = piece.repeats.max < kUnbounded ? piece.repeats.max : piece.repeats.min;
  return !piece.is_group() && count > (piece.characters.size() >= kLargeClass ? kMaxSpelledLength : kLongRun);
}

// Writes a regular expression as rules that each end with what comes next, so that xgrammar can decide nearly
// every token ahead of time. Its own Regex() builds wrong automata: -?(0|[1-9][0-9]{0,18})(\.[0-9]{1,20})?
// takes 011.
class RegexWriter {
 public:
  // What follows: fixed text, then an expression.
  struct Next {
    std::string Expression() const { return Seq(Literal(literal), rest); }

    std::string literal, rest;
  };

  RegexWriter(Spelling spelling, Rules& rules) : spelling_(spelling), rules_(rules) {}

  std::string Write(const Sequence& sequence, Next next) {
    for (const Piece& piece : std::views::reverse(sequence)) {
      const CharacterSet plain = piece.characters - Reserved(spelling_);
      const bool is_ended = !next.literal.empty() && absl::ascii_isascii(next.literal[0]) &&
                            (plain & CharacterSet::Of(next.literal.substr(0, 1))).empty();
      if (piece.characters.size() == 1 && !plain.empty() && piece.repeats == Counts{1, 1}) {
        std::string character;
        AppendCodePoint(plain.ranges()[0].first, character);
        next.literal.insert(0, character);
      } else if (IsWorthCounting(piece) && is_ended && !plain.empty()) {
        next = {.rest = rules_.Add(Seq(CountedRun(plain, piece.repeats, next.literal), next.rest))};
      } else {
        next = {.rest = Unroll(piece, next)};
      }
    }
    return next.Expression();
  }

 private:
  std::string Unroll(const Piece& piece, const Next& next) {
    const auto [min, max] = piece.repeats;
    Next rest = next;
    if (max == kUnbounded) {
      rest = {.rest = rules_.Reserve()};
      rules_.Define(rest.rest, Seq(Once(piece, rest), "|", next.Expression()));
    }
    for (int64_t i = min; i < max && max < kUnbounded; ++i) {
      rest = {.rest = rules_.Add(Seq(Once(piece, rest), "|", next.Expression()))};
    }
    for (int64_t i = 0; i < min; ++i) rest = {.rest = rules_.Add(Once(piece, rest))};
    return rest.Expression();
  }

  std::string Once(const Piece& piece, const Next& next) {
    std::vector<std::string> ways;
    if (piece.is_group()) {
      for (const Sequence& alternative : piece.alternatives) ways.push_back(Write(alternative, next));
    } else {
      for (const std::string& character : Spell(piece.characters))
        ways.push_back(Seq(character, next.Expression()));
    }
    return absl::StrJoin(ways, " | ");
  }

  // The ways to write one character of a set.
  std::vector<std::string> Spell(const CharacterSet& set) const {
    constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t", kLetters = "\"\\bfnrt";
    std::string letters;
    for (size_t i = 0; i < kEscaped.size() && spelling_ == Spelling::kJson; ++i) {
      if (!(set & CharacterSet::Of(kEscaped.substr(i, 1))).empty()) letters += kLetters[i];
    }
    std::vector<std::string> ways;
    if (!letters.empty()) ways.push_back(Seq(Literal("\\"), ClassOf(CharacterSet::Of(letters))));
    if (const CharacterSet plain = set - Reserved(spelling_); !plain.empty()) ways.push_back(ClassOf(plain));
    if (ways.empty()) ways.push_back(ClassOf(set & CharacterSet::Of("<")));
    return ways;
  }

  Spelling spelling_;
  Rules& rules_;
};

std::string ShapedString(Sequence shape, Spelling spelling, Rules& rules) {
  if (spelling == Spelling::kParameter && !shape.empty() && IsWorthCounting(shape.back())) {
    shape.back().characters = shape.back().characters - CharacterSet::Of("\n");
  }
  return Seq(Literal(Opener(spelling)),
             RegexWriter(spelling, rules).Write(shape, {std::string(Closer(spelling))}));
}

// The rest of a string, with its end.
std::string FreeString(Spelling spelling, Rules& rules) {
  if (spelling == Spelling::kParameter) return Seq(FreeText("</parameter>", rules), Literal(kParameterEnd));
  // \u may not name half of a surrogate pair. The assertion rules out most tokens that run past the quote.
  constexpr std::string_view kHex = "[0-9a-fA-F]";
  const std::string escape = rules.AnyOf({R"(["\\/bfnrt])", Seq(R"("u" [0-9a-cefA-CEF])", kHex, kHex, kHex),
                                          Seq(R"("u" [dD] [0-7])", kHex, kHex)});
  rules.Define("text", Seq(Literal("\""), "|", ClassOf(~Reserved(spelling)), R"(text | "\\")", escape,
                           R"(text (=[,:}\]\n]))"));
  return "text";
}

}  // namespace

std::string StringGrammar(const Json& schema, Spelling spelling, Rules& rules) {
  const Counts length = CountsOf(schema, "minLength", "maxLength");
  // A pattern without anchors may be easier to bound where it has to match the whole string.
  for (const Match match : {Match::kAnywhere, Match::kWhole}) {
    std::optional<Sequence> shape = ShapeOf(schema, match);
    if (!shape) break;
    if (LimitLength(*shape, length)) return ShapedString(*shape, spelling, rules);
    if (match == Match::kWhole)
      Refuse("`minLength` and `maxLength` cannot be enforced together with this pattern or format");
  }
  if (length.max == kUnbounded && length.min <= kMaxSpelledLength) {
    std::string start = Literal(Opener(spelling));
    for (int i = 0; i < length.min; ++i) start = Seq(start, ClassOf(~Reserved(spelling)));
    return Seq(start, FreeString(spelling, rules));
  }
  if (spelling == Spelling::kParameter && length.min < length.max) {
    // To allow several lines, the line break before the end tag is counted with the value, and is optional.
    return rules.Add(CountedRun(~Reserved(spelling), {length.min + 1, length.max}, kParameterEnd.substr(1)));
  }
  return ShapedString({{.characters = ~CharacterSet(), .repeats = length}}, spelling, rules);
}

std::string RegexGrammar(std::string_view pattern, Rules& rules, std::string_view end) {
  return rules.Add(
      RegexWriter(Spelling::kBare, rules).Write(ParseRegex(pattern, Match::kWhole), {std::string(end)}));
}

std::string FreeText(std::string_view excluded, Rules& rules) {
  std::vector<std::string> excludes;
  for (const char& byte : checkpoint::kTokenBytes) excludes.push_back(Literal({&byte, 1}));
  if (!excluded.empty()) excludes.push_back(Literal(excluded));
  return rules.Add(
      absl::StrCat("TagDispatch(loop_after_dispatch=false, excludes=(", absl::StrJoin(excludes, ", "), "))"));
}

}  // namespace mekong::coordinator::grammar
