#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace mekong::coordinator {

// "FIELD: cause". The HTTP front reads the field back, for OpenAI's `param`.
template <typename... Pieces>
absl::Status FieldError(std::string_view field, const Pieces&... cause) {
  return absl::InvalidArgumentError(absl::StrCat(field, ": ", cause...));
}

// A client's text, short enough to be quoted in an error.
inline std::string_view Excerpt(std::string_view text) { return text.substr(0, 80); }

}  // namespace mekong::coordinator
