#pragma once

#include <stdexcept>

#include "absl/strings/str_cat.h"

namespace mekong::coordinator::grammar {

// The writers of grammars run under RunBounded, which returns what they throw as INVALID_ARGUMENT.
[[noreturn]] void Refuse(const auto&... words) { throw std::invalid_argument(absl::StrCat(words...)); }

}  // namespace mekong::coordinator::grammar
