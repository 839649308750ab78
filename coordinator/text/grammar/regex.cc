#include "coordinator/text/grammar/regex.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "coordinator/text/grammar/refusal.h"
#include "coordinator/text/utf8.h"

namespace mekong::coordinator::grammar {
namespace {

constexpr int32_t kLastCodePoint = 0x10FFFF, kFirstSurrogate = 0xD800, kLastSurrogate = 0xDFFF;
constexpr int kMaxGroupDepth = 64;

CharacterSet Between(int32_t low, int32_t high) { return CharacterSet({{low, high}}); }

std::optional<CharacterSet> ClassNamed(char letter) {
  if (absl::ascii_isupper(letter)) {
    const std::optional<CharacterSet> opposite = ClassNamed(absl::ascii_tolower(letter));
    return opposite ? std::optional(~*opposite) : std::nullopt;
  }
  if (letter == 'd') return Between('0', '9');
  if (letter == 'w') return CharacterSet({{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
  if (letter != 's') return std::nullopt;
  return CharacterSet({{'\t', '\r'},
                       {' ', ' '},
                       {0xA0, 0xA0},
                       {0x1680, 0x1680},
                       {0x2000, 0x200A},
                       {0x2028, 0x2029},
                       {0x202F, 0x202F},
                       {0x205F, 0x205F},
                       {0x3000, 0x3000}});
}

class RegexParser {
 public:
  RegexParser(std::string_view pattern, Match match) : rest_(pattern), match_(match) {}

  Sequence Run() {
    Piece whole = ParseAlternatives(0);
    if (!rest_.empty()) Refuse("a parenthesis is not opened");
    return whole.alternatives.size() == 1 ? whole.alternatives[0] : Sequence{whole};
  }

 private:
  bool Take(std::string_view text) { return absl::ConsumePrefix(&rest_, text); }
  bool AtEndOfSequence() const { return rest_.empty() || rest_[0] == '|' || rest_[0] == ')'; }

  int32_t TakeCharacter() {
    if (rest_.empty()) Refuse("it ends too soon");
    const int32_t code_point = FirstCodePoint(rest_);
    rest_.remove_prefix(CharacterLength(rest_[0]));
    return code_point;
  }

  Piece ParseAlternatives(int depth) {
    if (depth > kMaxGroupDepth) Refuse("groups are nested deeper than ", kMaxGroupDepth);
    Piece group;
    do {
      group.alternatives.push_back(ParseSequence(depth));
    } while (Take("|"));
    return group;
  }

  // An anchor may stand only where nothing can come before it, or after it.
  Sequence ParseSequence(int depth) {
    const bool began_at_start = at_start_;
    const int starts_before = start_anchors_, ends_before = end_anchors_;
    Sequence sequence;
    while (!AtEndOfSequence()) {
      if (end_anchors_ > ends_before) Refuse("$ is supported only at the end");
      if (Take("^") || Take("\\A")) {
        if (!at_start_) Refuse("^ is supported only at the start");
        ++start_anchors_;
      } else if (Take("$") || Take("\\Z") || Take("\\z")) {
        ++end_anchors_;
      } else {
        sequence.push_back(ParsePiece(depth));
        at_start_ = false;
      }
    }
    at_start_ = began_at_start;
    if (depth == 0 && match_ == Match::kAnywhere) {
      const Piece anything = {.characters = ~CharacterSet(), .repeats = {}};
      if (start_anchors_ == starts_before) sequence.insert(sequence.begin(), anything);
      if (end_anchors_ == ends_before) sequence.push_back(anything);
    }
    return sequence;
  }

  Piece ParsePiece(int depth) {
    const int anchors_before = start_anchors_ + end_anchors_;
    Piece piece;
    if (Take("(")) {
      SkipGroupName();
      piece = ParseAlternatives(depth + 1);
      if (!Take(")")) Refuse("a parenthesis is not closed");
    } else {
      piece.characters = ParseCharacter();
    }
    piece.repeats = ParseRepeats().value_or(Counts{1, 1});
    if (piece.repeats.max > 1 && start_anchors_ + end_anchors_ > anchors_before)
      Refuse("an anchor cannot be repeated");
    Take("?");  // laziness does not change what matches
    return piece;
  }

  void SkipGroupName() {
    if (!Take("?") || Take(":")) return;
    const bool named = (Take("P<") || Take("<")) && !rest_.starts_with('=') && !rest_.starts_with('!');
    if (!named) Refuse("look-around and inline flags are not supported");
    while (!Take(">")) TakeCharacter();
  }

  std::optional<Counts> ParseRepeats() {
    if (Take("*")) return Counts{0, kUnbounded};
    if (Take("+")) return Counts{1, kUnbounded};
    if (Take("?")) return Counts{0, 1};
    const size_t close = rest_.find_first_not_of("0123456789,", 1);
    if (!rest_.starts_with('{') || close == rest_.npos || close == 1 || rest_[close] != '}')
      return std::nullopt;
    const std::vector<std::string_view> numbers = absl::StrSplit(rest_.substr(1, close - 1), ',');
    Counts counts;
    const auto read = [](std::string_view number, int64_t& count) {
      return number.empty() || absl::SimpleAtoi(number, &count);
    };
    if (numbers.size() > 2 || !read(numbers.front(), counts.min) || !read(numbers.back(), counts.max) ||
        counts.min > counts.max || counts.max > kUnbounded) {
      Refuse("the counts ", rest_.substr(0, close + 1), " are not valid");
    }
    rest_.remove_prefix(close + 1);
    return counts;
  }

  CharacterSet ParseCharacter() {
    if (Take(".")) return ~(CharacterSet::Of("\n\r") | Between(0x2028, 0x2029));
    if (rest_[0] == '*' || rest_[0] == '+' || rest_[0] == '?')
      Refuse(rest_.substr(0, 1), " has nothing to repeat");
    if (!Take("[")) return ParseMember();
    const bool negated = Take("^");
    CharacterSet set;
    while (!Take("]")) {
      const CharacterSet first = ParseMember();
      const bool is_range = first.size() == 1 && !rest_.starts_with("-]") && Take("-");
      const CharacterSet last = is_range ? ParseMember() : first;
      if (is_range && (last.size() != 1 || last.ranges() < first.ranges()))
        Refuse("a range of characters is not valid");
      set = set | (is_range ? Between(first.ranges()[0].first, last.ranges()[0].first) : first);
    }
    return negated ? ~set : set;
  }

  CharacterSet ParseMember() {
    int32_t code_point = TakeCharacter();
    if (code_point == '\\') {
      code_point = TakeCharacter();
      if (code_point < 0x80 && absl::ascii_isalnum(code_point)) {
        const char letter = code_point;
        if (const std::optional<CharacterSet> set = ClassNamed(letter)) return *set;
        code_point = ParseEscape(letter);
      }
    }
    return Between(code_point, code_point);
  }

  int32_t ParseEscape(char letter) {
    constexpr std::string_view kLetters = "fnrtv", kMeanings = "\f\n\r\t\v";
    if (const size_t index = kLetters.find(letter); index != kLetters.npos) return kMeanings[index];
    if (letter != 'x' && letter != 'u')
      Refuse("the escape \\", std::string_view(&letter, 1), " is not supported");
    const bool braced = Take("{");
    const std::string_view digits = rest_.substr(0, braced ? rest_.find('}') : letter == 'x' ? 2 : 4);
    int32_t code_point = 0;
    if (!absl::SimpleHexAtoi(digits, &code_point) || code_point < 0 || code_point > kLastCodePoint ||
        (code_point >= kFirstSurrogate && code_point <= kLastSurrogate)) {
      Refuse("an escape does not name a character");
    }
    rest_.remove_prefix(digits.size());
    if (braced) Take("}");
    return code_point;
  }

  std::string_view rest_;
  Match match_;
  bool at_start_ = true;
  int start_anchors_ = 0, end_anchors_ = 0;  // seen so far
};

Counts LengthOf(const Sequence& sequence);

Counts LengthOfOne(const Piece& piece) {
  if (!piece.is_group()) return {1, 1};
  Counts length = {kUnbounded, 0};
  for (const Sequence& alternative : piece.alternatives) {
    const Counts one = LengthOf(alternative);
    length = {std::min(length.min, one.min), std::max(length.max, one.max)};
  }
  return length;
}

Counts LengthOf(const Sequence& sequence) {
  Counts length = {0, 0};
  for (const Piece& piece : sequence) {
    const Counts one = LengthOfOne(piece);
    length = {std::min(length.min + one.min * piece.repeats.min, kUnbounded),
              std::min(length.max + one.max * piece.repeats.max, kUnbounded)};
  }
  return length;
}

}  // namespace

CharacterSet::CharacterSet(std::vector<Range> ranges) {
  std::ranges::sort(ranges);
  const auto add = [&](int32_t low, int32_t high) {
    if (low > high) return;
    if (ranges_.empty() || low > ranges_.back().second + 1) ranges_.emplace_back(low, high);
    ranges_.back().second = std::max(ranges_.back().second, high);
  };
  for (const auto& [low, high] : ranges) add(low, std::min(high, kFirstSurrogate - 1));
  for (const auto& [low, high] : ranges) add(std::max(low, kLastSurrogate + 1), high);
}

CharacterSet CharacterSet::Of(std::string_view ascii) {
  std::vector<Range> ranges;
  for (const char character : ascii) ranges.emplace_back(character, character);
  return CharacterSet(ranges);
}

CharacterSet CharacterSet::operator|(const CharacterSet& other) const {
  std::vector<Range> both = ranges_;
  both.insert(both.end(), other.ranges_.begin(), other.ranges_.end());
  return CharacterSet(both);
}

CharacterSet CharacterSet::operator~() const {
  std::vector<Range> gaps = {{0, kLastCodePoint}};
  for (const auto& [low, high] : ranges_) {
    gaps.back().second = low - 1;
    gaps.emplace_back(high + 1, kLastCodePoint);
  }
  return CharacterSet(gaps);
}

int CharacterSet::size() const {
  int size = 0;
  for (const auto& [low, high] : ranges_) size += high - low + 1;
  return size;
}

Sequence ParseRegex(std::string_view pattern, Match match) {
  if (!IsValidUtf8(pattern)) Refuse("it is not valid UTF-8");
  return RegexParser(pattern, match).Run();
}

bool LimitLength(Sequence& sequence, Counts length) {
  const Counts natural = LengthOf(sequence);
  if (natural.min >= length.min && natural.max <= length.max) return true;
  const auto freedom = [](const Piece& piece) { return piece.repeats.max - piece.repeats.min; };
  const auto freest = std::ranges::max_element(sequence.rbegin(), sequence.rend(), {}, freedom);
  if (freest == sequence.rend()) return false;

  Counts repeats = std::exchange(freest->repeats, {0, 0});
  const Counts others = LengthOf(sequence), one = LengthOfOne(*freest);
  if (one.min == 0 || length.max < others.max) return false;
  repeats.min = std::max(repeats.min, (length.min - others.min + one.min - 1) / one.min);
  if (length.max < kUnbounded) repeats.max = std::min(repeats.max, (length.max - others.max) / one.max);
  freest->repeats = repeats;
  return repeats.min <= repeats.max;
}

}  // namespace mekong::coordinator::grammar
