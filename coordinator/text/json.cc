#include "coordinator/text/json.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "coordinator/text/utf8.h"

namespace mekong::coordinator {
namespace {

absl::Status CheckLimits(std::string_view text) {
  const auto exceeds = [](const auto&... words) {
    return absl::InvalidArgumentError(absl::StrCat("JSON ", words...));
  };
  JsonQuotes quotes;
  std::vector<int> members = {0};  // of each value that is open
  int values = 0;
  for (const char byte : text) {
    if (byte == '\0') return exceeds("cannot hold a NUL byte");
    if (quotes.Push(byte)) continue;
    const bool opens = byte == '{' || byte == '[';
    if (opens) members.push_back(0);
    if ((byte == '}' || byte == ']') && members.size() > 1) members.pop_back();
    if (members.size() > kMaxJsonDepth + 1) return exceeds("is nested deeper than ", kMaxJsonDepth);
    if (byte == ':' && ++members.back() > kMaxJsonMembers)
      return exceeds("has an object of over ", kMaxJsonMembers, " members");
    if ((opens || byte == ',') && ++values > kMaxJsonValues)
      return exceeds("has over ", kMaxJsonValues, " values");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<nlohmann::ordered_json> ParseJson(std::string_view text) {
  ABSL_RETURN_IF_ERROR(CheckLimits(text));
  try {
    return absl::StatusOr<nlohmann::ordered_json>(std::in_place, nlohmann::ordered_json::parse(text));
  } catch (const nlohmann::ordered_json::exception& error) {
    // The message starts with the exception's class, and may quote all of a long string.
    const std::string_view message = error.what();
    return absl::InvalidArgumentError(
        absl::StrCat("invalid JSON:", ToValidUtf8(message.substr(message.find(']') + 1, 200))));
  }
}

const nlohmann::ordered_json& Member(const nlohmann::ordered_json& object, std::string_view key) {
  static const nlohmann::ordered_json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

void AppendJsonEscaped(std::string_view text, std::string& out) {
  constexpr std::string_view kShort = "\"\\\b\f\n\r\t", kLetters = "\"\\bfnrt";
  for (const char byte : text) {
    if (static_cast<uint8_t>(byte) >= ' ' && byte != '"' && byte != '\\') {
      out += byte;
    } else if (const size_t index = kShort.find(byte); index != std::string_view::npos) {
      out += {'\\', kLetters[index]};
    } else {
      absl::StrAppendFormat(&out, "\\u%04x", byte);
    }
  }
}

void AppendJsonString(std::string_view text, std::string& out) {
  out += '"';
  AppendJsonEscaped(text, out);
  out += '"';
}

}  // namespace mekong::coordinator
