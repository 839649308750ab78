// What a tool's schema says about its parameters.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace mekong::coordinator {

// A set of JSON's types is the sum of these.
enum JsonType : unsigned {
  kStringType = 1,
  kNumberType = 2,
  kBooleanType = 4,
  kNullType = 8,
  kArrayType = 16,
  kObjectType = 32,
  kAnyType = 63,
};

// The `function` of the tool with this name, or null.
const nlohmann::ordered_json* FindFunction(const nlohmann::ordered_json& tools, std::string_view name);

// What "#" or "#/..." names in `root`; null for any other reference.
const nlohmann::ordered_json* ResolveReference(const nlohmann::ordered_json& root,
                                               const nlohmann::ordered_json& reference);

// The types that `schema`, a part of `root`, allows.
unsigned TypesOf(const nlohmann::ordered_json& root, const nlohmann::ordered_json& schema);
// Likewise for a parameter. One that is not declared may have any type.
unsigned ParameterTypes(const nlohmann::ordered_json& tools, std::string_view function,
                        std::string_view parameter);

}  // namespace mekong::coordinator
