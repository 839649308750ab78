// Tokens' bytes in, text that is safe to send out.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/text/utf8.h"

namespace mekong::coordinator {

// Holds back part of a character, and what may yet become a stop string. Each byte costs constant time for
// each stop string.
class TextStream {
 public:
  // The stop strings are valid UTF-8; empty ones are ignored.
  explicit TextStream(std::span<const std::string> stop = {});

  // Appends valid UTF-8 to `text`, up to the first stop string. Stop strings that end in these bytes are
  // passed over unless `may_stop`.
  void Push(std::string_view bytes, std::string& text, bool may_stop = true);
  // Appends what was held back.
  void Finish(std::string& text);

  // The stop string that ended the text, after which nothing more is appended.
  const std::optional<std::string>& stopped_by() const { return stopped_by_; }

 private:
  // Knuth-Morris-Pratt.
  struct StopString {
    explicit StopString(std::string stop);
    // Whether the string ends with this byte.
    bool Advance(char byte);

    std::string text;
    std::vector<int> borders;  // [n]: of the first n bytes, the longest proper prefix that is also a suffix
    int matched = 0;
  };

  Utf8Decoder decoder_;
  std::vector<StopString> stops_;
  std::string held_;
  std::optional<std::string> stopped_by_;
};

}  // namespace mekong::coordinator
