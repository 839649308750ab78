// JSON from users and models.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace mekong::coordinator {

inline constexpr int kMaxJsonDepth = 64;
inline constexpr int kMaxJsonMembers = 4096;  // of one object
inline constexpr int kMaxJsonValues = 1 << 21;

// Within the limits above, so in bounded time, memory and stack. Errors are INVALID_ARGUMENT.
absl::StatusOr<nlohmann::ordered_json> ParseJson(std::string_view text);

// object[key]; null if `object` is not one, or lacks the key.
const nlohmann::ordered_json& Member(const nlohmann::ordered_json& object, std::string_view key);

// What stands between a JSON string's quotes. Text beyond ASCII stays as it is.
void AppendJsonEscaped(std::string_view text, std::string& out);
void AppendJsonString(std::string_view text, std::string& out);

// Follows JSON text byte by byte, to tell what is inside a string.
class JsonQuotes {
 public:
  // Whether this byte is part of a string, its quotes included.
  bool Push(char byte) {
    const bool was_inside = inside_;
    if (byte == '"' && !escaped_) inside_ = !inside_;
    escaped_ = inside_ && !escaped_ && byte == '\\';
    return was_inside || inside_;
  }
  bool inside() const { return inside_; }

 private:
  bool inside_ = false;
  bool escaped_ = false;
};

}  // namespace mekong::coordinator
