#include "coordinator/text/jinja/lexer.h"

#include <utf8proc.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "coordinator/text/jinja/strings.h"
#include "coordinator/text/utf8.h"

namespace mekong::coordinator::jinja {
namespace {

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> Run() && {
    for (LexText(); !rest_.empty(); LexText()) LexTag();
    Emit(Token::kEnd, "the end");
    return std::move(tokens_);
  }

 private:
  char Peek(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }

  std::string_view Take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    line_ += std::ranges::count(taken, '\n');
    return taken;
  }

  void SkipSpace() { Take(rest_.size() - Strip(rest_, Ends::kLeft).size()); }

  void Emit(Token::Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

  void LexText() {
    size_t length = rest_.find('{');
    while (length != rest_.npos && Peek(length + 1) != '{' && Peek(length + 1) != '%' &&
           Peek(length + 1) != '#') {
      length = rest_.find('{', length + 1);
    }
    const bool starts_line =
        rest_.size() == source_.size() || source_[source_.size() - rest_.size() - 1] == '\n';
    std::string_view text = Take(length);
    if (Peek(2) == '-') {
      text = Strip(text, Ends::kRight);
    } else if (!rest_.empty() && Peek(1) != '{' && Peek(2) != '+') {
      const size_t last_line = text.rfind('\n') + 1;
      const bool indents_tag =
          (last_line > 0 || starts_line) && Strip(text.substr(last_line), Ends::kLeft).empty();
      if (indents_tag) text = text.substr(0, last_line);
    }
    if (!text.empty()) Emit(Token::kText, text);
  }

  void LexTag() {
    const char kind = Take(2)[1];
    if (Peek() == '-' || Peek() == '+') Take(1);
    if (kind == '#') {
      while (!TakeClose("#}")) Take(1);
      return;
    }
    const std::string_view close = kind == '{' ? "}}" : "%}";
    Emit(kind == '{' ? Token::kOpenOutput : Token::kOpenStatement, kind == '{' ? "{{" : "{%");
    open_braces_ = 0;
    for (SkipSpace(); (open_braces_ > 0 && !rest_.empty()) || !TakeClose(close); SkipSpace()) LexInsideTag();
    Emit(Token::kClose, close);
  }

  // Also takes the whitespace that the end of the tag removes.
  bool TakeClose(std::string_view close) {
    if (rest_.empty()) SyntaxError(line_, absl::StrCat(close, " is missing"));
    const bool has_sign = Peek() == '-' || Peek() == '+';
    if (!rest_.substr(has_sign).starts_with(close)) return false;
    const char sign = Take(has_sign + close.size())[0];
    if (sign == '-') SkipSpace();
    if (!has_sign && close != "}}" && Peek() == '\n') Take(1);
    return true;
  }

  void LexInsideTag() {
    const char first = Peek();
    if (first == '"' || first == '\'') return LexString();
    if (absl::ascii_isdigit(first)) return LexNumber();
    size_t length = 0;
    while (absl::ascii_isalnum(Peek(length)) || Peek(length) == '_') ++length;
    if (length > 0) return Emit(Token::kName, Take(length));
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//"}) {
      if (rest_.starts_with(pair)) return Emit(Token::kSymbol, Take(2));
    }
    open_braces_ += (first == '{') - (first == '}');
    Emit(Token::kSymbol, Take(CharacterLength(first)));
  }

  void LexNumber() {
    size_t length = 0;
    const auto take_digits_after = [&](size_t prefix) {
      if (!absl::ascii_isdigit(Peek(length + prefix))) return;
      for (length += prefix; absl::ascii_isdigit(Peek(length));) ++length;
    };
    take_digits_after(0);
    if (Peek(length) == '.') take_digits_after(1);
    if (absl::ascii_tolower(Peek(length)) == 'e') {
      take_digits_after(Peek(length + 1) == '-' || Peek(length + 1) == '+' ? 2 : 1);
    }
    Emit(Token::kNumber, Take(length));
  }

  void LexString() {
    const char quote = Take(1)[0];
    std::string text;
    while (Peek() != quote) {
      if (rest_.size() < 2) SyntaxError(line_, "a string is not closed");
      Peek() == '\\' ? LexEscape(text) : void(text += Take(1));
    }
    Take(1);
    Emit(Token::kString, text);
  }

  void LexEscape(std::string& text) {
    constexpr std::string_view kLetters = "abfnrtv0\\'\"";
    constexpr char kMeanings[] = "\a\b\f\n\r\t\v\0\\'\"";
    const char letter = Take(2)[1];
    if (const size_t index = kLetters.find(letter); index != kLetters.npos) {
      text += kMeanings[index];
    } else if (letter == 'x' || letter == 'u' || letter == 'U') {
      int32_t code_point = 0;
      const std::string_view digits = Take(letter == 'x' ? 2 : letter == 'u' ? 4 : 8);
      if (!absl::SimpleHexAtoi(digits, &code_point) || !utf8proc_codepoint_valid(code_point)) {
        SyntaxError(line_, "an escape does not name a character");
      }
      AppendCodePoint(code_point, text);
    } else if (letter != '\n') {
      text += {'\\', letter};
    }
  }

  std::string_view source_, rest_;
  int line_ = 1;
  int open_braces_ = 0;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> Lex(std::string_view source) {
  if (!IsValidUtf8(source)) throw Error("it is not UTF-8");
  const std::string lines = absl::StrReplaceAll(source, {{"\r\n", "\n"}, {"\r", "\n"}});
  return Lexer(absl::StripSuffix(absl::StripPrefix(lines, "\xEF\xBB\xBF"), "\n")).Run();
}

void SyntaxError(int line, std::string_view message) {
  throw Error(absl::StrCat("line ", line, ": ", message));
}

}  // namespace mekong::coordinator::jinja
