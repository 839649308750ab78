#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace mekong::coordinator {

// The number of bytes of the character that `lead` starts, in valid UTF-8.
inline int CharacterLength(char lead) {
  const auto byte = static_cast<uint8_t>(lead);
  return byte < 0xC0 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

inline bool IsContinuationByte(char byte) { return (byte & 0xC0) == 0x80; }

// Of non-empty, valid UTF-8.
int32_t FirstCodePoint(std::string_view text);
void AppendCodePoint(int32_t code_point, std::string& text);

bool IsValidUtf8(std::string_view bytes);
// Replaces each broken character with U+FFFD.
std::string ToValidUtf8(std::string_view bytes);

// ToValidUtf8 for bytes that come in pieces.
class Utf8Decoder {
 public:
  // Appends the characters that are complete.
  void Push(std::string_view bytes, std::string& text);
  void Finish(std::string& text);

 private:
  bool Continues(uint8_t byte) const;

  std::string partial_;
};

}  // namespace mekong::coordinator
