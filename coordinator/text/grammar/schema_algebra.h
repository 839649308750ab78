// Reading JSON schemas, and combining them.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "coordinator/text/grammar/regex.h"

namespace mekong::coordinator::grammar {

using Json = nlohmann::ordered_json;

// Only the keywords that say something about a value. One that cannot be enforced is refused.
Json Assertions(const Json& schema);

Counts CountsOf(const Json& schema, std::string_view min_keyword, std::string_view max_keyword);
// Empty if it is absent.
const Json& ListOf(const Json& schema, std::string_view keyword);
bool Lists(const Json& list, const Json& value);
const Json& Dereference(const Json& root, const Json& reference);

// A schema for the values that meet both, which are Assertions.
Json Intersect(Json a, const Json& b);

// Whether the values written for one schema are sure to fail the other.
bool AreExclusive(const Json& root, const Json& a, const Json& b);

// Those that are required, and those with a single value, which may tell one kind of object from another.
bool IsAlwaysWritten(const Json& root, const Json& object, std::string_view property);

}  // namespace mekong::coordinator::grammar
