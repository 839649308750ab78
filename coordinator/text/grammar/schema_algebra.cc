#include "coordinator/text/grammar/schema_algebra.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "coordinator/text/grammar/refusal.h"
#include "coordinator/text/json.h"
#include "coordinator/text/tool_schema.h"

namespace mekong::coordinator::grammar {
namespace {

constexpr std::string_view kEnforced[] = {"$ref",
                                          "additionalItems",
                                          "additionalProperties",
                                          "allOf",
                                          "anyOf",
                                          "const",
                                          "enum",
                                          "exclusiveMaximum",
                                          "exclusiveMinimum",
                                          "format",
                                          "items",
                                          "maxItems",
                                          "maxLength",
                                          "maxProperties",
                                          "maximum",
                                          "minItems",
                                          "minLength",
                                          "minProperties",
                                          "minimum",
                                          "multipleOf",
                                          "oneOf",
                                          "pattern",
                                          "patternProperties",
                                          "prefixItems",
                                          "properties",
                                          "propertyNames",
                                          "required",
                                          "type"};
// JSON Schema has validators ignore the keywords that are in neither list.
constexpr std::string_view kRefused[] = {
    "$dynamicRef",       "$recursiveRef",         "contains",   "dependencies",
    "dependentRequired", "dependentSchemas",      "if",         "not",
    "unevaluatedItems",  "unevaluatedProperties", "uniqueItems"};

Json CommonItems(const Json& a, const Json& b) {
  Json common = Json::array();
  for (const Json& item : a) {
    if (Lists(b, item)) common.push_back(item);
  }
  return common;
}

Json CommonTypes(const Json& a, const Json& b) {
  Json common = CommonItems(a, b);
  if ((Lists(a, "number") && Lists(b, "integer")) || (Lists(a, "integer") && Lists(b, "number")))
    common.push_back("integer");
  return common;
}

Json BothOf(const Json& a, const Json& b) { return {{"allOf", Json::array({a, b})}}; }

// additionalProperties and items speak of what their own schema does not declare.
void CheckRestKeyword(const Json& a, const Json& b, std::string_view rest, std::string_view declared) {
  if (!a.contains(rest) || a[rest] == true || !b.contains(declared)) return;
  for (const auto& [name, part] : b[declared].items()) {
    if (!Member(a, declared).contains(name))
      Refuse("`", rest, "` cannot be enforced across `allOf`, `anyOf` or `$ref`");
  }
}

Json IntersectKeyword(std::string_view keyword, Json a, const Json& b) {
  if (keyword == "type") return CommonTypes(a, b);
  if (keyword == "enum") return CommonItems(a, b);
  if (keyword.starts_with("min") || keyword == "exclusiveMinimum") return std::max(a, b);
  if (keyword.starts_with("max") || keyword == "exclusiveMaximum") return std::min(a, b);
  if (keyword == "required" || keyword == "allOf") {
    for (const Json& item : b) a.push_back(item);
  } else if (keyword == "properties") {
    for (const auto& [name, part] : b.items()) a[name] = a.contains(name) ? BothOf(a[name], part) : part;
  } else {
    Refuse("two different `", keyword, "` cannot be enforced on one value");
  }
  return a;
}

const Json& Resolved(const Json& root, const Json& schema) {
  const Json* target = ResolveReference(root, Member(schema, "$ref"));
  return *(target ? target : &schema);
}

// Null unless the schema lists its values.
Json ValuesOf(const Json& root, const Json& schema) {
  const Json& resolved = Resolved(root, schema);
  return resolved.contains("const") ? Json::array({resolved["const"]}) : Member(resolved, "enum");
}

bool HaveOtherValues(const Json& root, const Json& a, const Json& b) {
  const Json values = ValuesOf(root, a), others = ValuesOf(root, b);
  return values.is_array() && others.is_array() && CommonItems(values, others).empty();
}

}  // namespace

Json Assertions(const Json& schema) {
  if (schema == false) Refuse("the schema `false` allows no value");
  if (!schema.is_object() && schema != true) Refuse("a schema must be an object, not ", schema.type_name());
  Json assertions = Json::object();
  if (!schema.is_object()) return assertions;
  for (const auto& [keyword, value] : schema.items()) {
    if (std::ranges::count(kEnforced, keyword) > 0) assertions[keyword] = value;
    if (std::ranges::count(kRefused, keyword) > 0 && !(keyword == "uniqueItems" && value == false)) {
      Refuse("`", keyword, "` cannot be enforced");
    }
  }
  return assertions;
}

Counts CountsOf(const Json& schema, std::string_view min_keyword, std::string_view max_keyword) {
  const auto count = [&](std::string_view keyword, int64_t otherwise) -> int64_t {
    const Json& value = Member(schema, keyword);
    if (value.is_null()) return otherwise;
    if (!value.is_number() || value < 0) Refuse("`", keyword, "` must be a count");
    return std::min<double>(value.get<double>(), kUnbounded);
  };
  const Counts counts = {count(min_keyword, 0), count(max_keyword, kUnbounded)};
  if (counts.min > counts.max || counts.min == kUnbounded) Refuse("`", min_keyword, "` is too large");
  return counts;
}

const Json& ListOf(const Json& schema, std::string_view keyword) {
  const Json& list = Member(schema, keyword);
  if (!list.is_null() && !list.is_array()) Refuse("`", keyword, "` must be a list");
  return list;
}

bool Lists(const Json& list, const Json& value) {
  return std::find(list.begin(), list.end(), value) != list.end();
}

const Json& Dereference(const Json& root, const Json& reference) {
  const Json* target = ResolveReference(root, reference);
  if (!target) Refuse("`$ref` ", reference.dump().substr(0, 100), " names no part of this schema");
  return *target;
}

Json Intersect(Json a, const Json& b) {
  for (const auto& [rest, declared] : {std::pair("additionalProperties", "properties"),
                                       {"additionalProperties", "patternProperties"},
                                       {"items", "prefixItems"}}) {
    CheckRestKeyword(a, b, rest, declared);
    CheckRestKeyword(b, a, rest, declared);
  }
  for (const auto& [keyword, value] : b.items()) {
    a[keyword] =
        a.contains(keyword) && a[keyword] != value ? IntersectKeyword(keyword, a[keyword], value) : value;
  }
  return a;
}

bool AreExclusive(const Json& root, const Json& a, const Json& b) {
  const unsigned common_types = TypesOf(root, a) & TypesOf(root, b);
  if (common_types == 0 || HaveOtherValues(root, a, b)) return true;
  const Json &object = Resolved(root, a), &other = Resolved(root, b);
  if (Member(object, "type").is_array() || Member(other, "type").is_array()) return false;
  for (const auto& [name, part] : Member(object, "properties").items()) {
    if (IsAlwaysWritten(root, object, name) && IsAlwaysWritten(root, other, name) &&
        HaveOtherValues(root, part, Member(Member(other, "properties"), name))) {
      return true;
    }
  }
  return false;
}

bool IsAlwaysWritten(const Json& root, const Json& object, std::string_view property) {
  return Lists(ListOf(object, "required"), property) ||
         ValuesOf(root, Member(Member(object, "properties"), property)).size() == 1;
}

}  // namespace mekong::coordinator::grammar
