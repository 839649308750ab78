#include "coordinator/text/jinja/strings.h"

#include <algorithm>

#include "coordinator/text/jinja/print.h"
#include "coordinator/text/utf8.h"

namespace mekong::coordinator::jinja {
namespace {

bool IsSpace(int32_t c) {
  return (c >= '\t' && c <= '\r') || (c >= 0x1C && c <= ' ') || c == 0x85 || c == 0xA0 || c == 0x1680 ||
         (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 || c == 0x202F || c == 0x205F ||
         c == 0x3000;
}

std::string_view LastCharacter(std::string_view text) {
  size_t start = text.size() - 1;
  while (IsContinuationByte(text[start])) --start;
  return text.substr(start);
}

size_t FindSpace(std::string_view text) {
  for (size_t at = 0; at < text.size(); at += CharacterLength(text[at])) {
    if (IsSpace(FirstCodePoint(text.substr(at)))) return at;
  }
  return std::string_view::npos;
}

SourcedText PartOf(const SourcedText& text, std::string_view part) {
  return text.Slice(part.data() - text.bytes().data(), part.size());
}

}  // namespace

std::string_view Strip(std::string_view text, Ends ends, std::optional<std::string_view> characters) {
  const auto strips = [&](std::string_view character) {
    return characters ? characters->find(character) != std::string_view::npos
                      : IsSpace(FirstCodePoint(character));
  };
  while (ends != Ends::kRight && !text.empty() && strips(text.substr(0, CharacterLength(text[0])))) {
    text.remove_prefix(CharacterLength(text[0]));
  }
  while (ends != Ends::kLeft && !text.empty() && strips(LastCharacter(text))) {
    text.remove_suffix(LastCharacter(text).size());
  }
  return text;
}

SourcedText Strip(const SourcedText& text, Ends ends, const Value& characters) {
  return PartOf(text, characters.given() ? Strip(text.bytes(), ends, characters.Text().bytes())
                                         : Strip(text.bytes(), ends));
}

List Split(const SourcedText& text, const Value& separator, int64_t limit) {
  const bool at_spaces = !separator.given();
  const std::string_view mark = at_spaces ? std::string_view() : separator.Text().bytes();
  if (!at_spaces && mark.empty()) throw Error("the separator is empty");
  List parts;
  for (std::string_view rest = text.bytes();;) {
    if (at_spaces) rest = Strip(rest, Ends::kLeft);
    if (at_spaces && rest.empty()) return parts;
    const size_t end = std::ssize(parts) == limit ? rest.npos : at_spaces ? FindSpace(rest) : rest.find(mark);
    parts.emplace_back(PartOf(text, rest.substr(0, end)));
    CheckSize(parts.size() * sizeof(SourcedText));
    if (end == rest.npos) return parts;
    rest.remove_prefix(end + mark.size());
  }
}

SourcedText Join(const List& items, const SourcedText& separator) {
  SourcedText joined;
  for (const Value& item : items) {
    if (&item != items.data()) joined.Append(separator);
    Print(item, joined);
  }
  return joined;
}

SourcedText MapCharacters(const SourcedText& text, int32_t (*map)(int32_t)) {
  const std::string_view bytes = text.bytes();
  SourcedText mapped;
  for (size_t at = 0; at < bytes.size(); at += CharacterLength(bytes[at])) {
    std::string character;
    AppendCodePoint(map(FirstCodePoint(bytes.substr(at))), character);
    mapped.Append(character, text.source(at));
  }
  return mapped;
}

}  // namespace mekong::coordinator::jinja
