#include "coordinator/text/utf8.h"

#include <simdjson.h>
#include <utf8proc.h>

namespace mekong::coordinator {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

}  // namespace

int32_t FirstCodePoint(std::string_view text) {
  int32_t code_point = 0;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), text.size(), &code_point);
  return code_point;
}

void AppendCodePoint(int32_t code_point, std::string& text) {
  char bytes[4];
  text.append(bytes, utf8proc_encode_char(code_point, reinterpret_cast<uint8_t*>(bytes)));
}

bool IsValidUtf8(std::string_view bytes) { return simdjson::validate_utf8(bytes); }

std::string ToValidUtf8(std::string_view bytes) {
  std::string text;
  Utf8Decoder decoder;
  decoder.Push(bytes, text);
  decoder.Finish(text);
  return text;
}

void Utf8Decoder::Push(std::string_view bytes, std::string& text) {
  for (const uint8_t byte : bytes) {
    if (!partial_.empty() && !Continues(byte)) Finish(text);
    if (partial_.empty() && byte >= 0x80 && (byte < 0xC2 || byte > 0xF4)) {
      text += kReplacement;
      continue;
    }
    partial_ += static_cast<char>(byte);
    if (std::ssize(partial_) == CharacterLength(partial_[0])) {
      text += partial_;
      partial_.clear();
    }
  }
}

void Utf8Decoder::Finish(std::string& text) {
  if (!partial_.empty()) text += kReplacement;
  partial_.clear();
}

// The second byte's range rules out overlong forms, surrogates and what lies past U+10FFFF.
bool Utf8Decoder::Continues(uint8_t byte) const {
  const uint8_t lead = partial_.size() == 1 ? partial_[0] : 0;
  const uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  return byte >= low && byte <= high;
}

}  // namespace mekong::coordinator
