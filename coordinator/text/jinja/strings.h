// Python's string operations. Each byte of a result keeps its source.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "coordinator/text/jinja/value.h"

namespace mekong::coordinator::jinja {

enum class Ends { kLeft, kRight, kBoth };

// Strips whitespace unless `characters` are given.
std::string_view Strip(std::string_view text, Ends ends, std::optional<std::string_view> characters = {});
SourcedText Strip(const SourcedText& text, Ends ends, const Value& characters);

// Splits at runs of whitespace unless `separator` is given. A negative `limit` is none.
List Split(const SourcedText& text, const Value& separator, int64_t limit);
SourcedText Join(const List& items, const SourcedText& separator);
SourcedText MapCharacters(const SourcedText& text, int32_t (*map)(int32_t));

}  // namespace mekong::coordinator::jinja
