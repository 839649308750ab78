#include "coordinator/text/jinja/print.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "coordinator/text/json.h"
#include "coordinator/text/utf8.h"

namespace mekong::coordinator::jinja {
namespace {

std::string FloatRepr(double number) {
  const double magnitude = std::abs(number);
  const bool fixed = magnitude == 0 || (magnitude >= 1e-4 && magnitude < 1e16);
  const auto format = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  char digits[32];
  std::string text(digits, std::to_chars(digits, std::end(digits), number, format).ptr);
  return fixed && text.find('.') == std::string::npos ? text + ".0" : text;
}

bool IsPrintable(int32_t code_point) {
  const char group = utf8proc_category_string(code_point)[0];
  return code_point == ' ' || (group != 'C' && group != 'Z');
}

void AppendStringRepr(std::string_view text, std::string& out) {
  const char quote = text.find('\'') != text.npos && text.find('"') == text.npos ? '"' : '\'';
  out += quote;
  for (; !text.empty(); text.remove_prefix(CharacterLength(text[0]))) {
    const int32_t c = FirstCodePoint(text);
    if (c == quote || c == '\\') out += '\\';
    if (IsPrintable(c)) {
      AppendCodePoint(c, out);
    } else if (c == '\n' || c == '\r' || c == '\t') {
      out += c == '\n' ? "\\n" : c == '\r' ? "\\r" : "\\t";
    } else {
      out += c < 0x100     ? absl::StrFormat("\\x%02x", c)
             : c < 0x10000 ? absl::StrFormat("\\u%04x", c)
                           : absl::StrFormat("\\U%08x", c);
    }
  }
  out += quote;
}

std::string EscapeNonAscii(std::string_view text) {
  std::string out;
  for (; !text.empty(); text.remove_prefix(CharacterLength(text[0]))) {
    const int32_t c = FirstCodePoint(text);
    if (c < 0x7F) {
      out += text[0];
    } else if (c < 0x10000) {
      absl::StrAppendFormat(&out, "\\u%04x", c);
    } else {
      absl::StrAppendFormat(&out, "\\u%04x\\u%04x", 0xD7C0 + (c >> 10), 0xDC00 + (c & 0x3FF));
    }
  }
  return out;
}

// Writes json.dumps(value) or repr(value), which differ in their scalars alone.
class Writer {
 public:
  enum Dialect { kJson, kPython };
  Writer(Dialect dialect, JsonStyle style) : dialect_(dialect), style_(std::move(style)) {}

  std::string Run(const Value& value) && {
    Write(value, 0);
    return style_.ensure_ascii ? EscapeNonAscii(out_) : std::move(out_);
  }

 private:
  void Write(const Value& value, int depth) {
    CheckSize(out_.size());
    if (const List* list = value.If<List>()) {
      Enclose("[]", *list, depth, [&](const Value& item) { Write(item, depth + 1); });
    } else if (const Dict* dict = value.If<Dict>()) {
      WriteDict(*dict, depth);
    } else if (const SourcedText* text = value.If<SourcedText>()) {
      dialect_ == kJson ? AppendJsonString(text->bytes(), out_) : AppendStringRepr(text->bytes(), out_);
    } else {
      out_ += Scalar(value);
    }
  }

  void WriteDict(Dict dict, int depth) {
    if (style_.sort_keys) std::ranges::stable_sort(dict, std::less(), &Dict::value_type::first);
    Enclose("{}", dict, depth, [&](const Dict::value_type& entry) {
      const Value& key = entry.first;
      Write(dialect_ == kJson && !key.If<SourcedText>() ? Word(Scalar(key)) : key, depth + 1);
      out_ += style_.key_separator;
      Write(entry.second, depth + 1);
    });
  }

  void Enclose(std::string_view brackets, const auto& items, int depth, const auto& write) {
    out_ += brackets[0];
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) out_ += style_.item_separator;
      BreakLine(depth + 1);
      write(items[i]);
    }
    if (!items.empty()) BreakLine(depth);
    out_ += brackets[1];
  }

  void BreakLine(int depth) {
    if (style_.indent) out_.append("\n").append(*style_.indent * depth, ' ');
  }

  std::string Scalar(const Value& value) const {
    const bool json = dialect_ == kJson;
    if (value.If<Value::None>()) return json ? "null" : "None";
    if (value.If<bool>()) return value.Truthy() ? (json ? "true" : "True") : (json ? "false" : "False");
    if (value.If<int64_t>()) return absl::StrCat(value.Integer());
    if (value.If<double>()) return FloatRepr(value.Number());
    throw Error(absl::StrCat("cannot write ", value.TypeName()));
  }

  Dialect dialect_;
  JsonStyle style_;
  std::string out_;
};

}  // namespace

void Print(const Value& value, SourcedText& out) {
  if (const SourcedText* text = value.If<SourcedText>()) {
    out.Append(*text);
  } else if (value.defined()) {
    out.Append(Writer(Writer::kPython, {}).Run(value), Source::kUser);
  }
  CheckSize(out.size());
}

SourcedText ToText(const Value& value) {
  SourcedText text;
  Print(value, text);
  return text;
}

std::string ToJson(const Value& value, const JsonStyle& style) {
  return Writer(Writer::kJson, style).Run(value);
}

}  // namespace mekong::coordinator::jinja
