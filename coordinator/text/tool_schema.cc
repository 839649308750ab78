#include "coordinator/text/tool_schema.h"

#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "coordinator/text/json.h"

namespace mekong::coordinator {
namespace {

using Json = nlohmann::ordered_json;

// References may form cycles, so a search visits no more schemas than this.
constexpr int kMaxVisits = 256;

unsigned TypeNamed(const Json& name) {
  if (name == "string") return kStringType;
  if (name == "number" || name == "integer") return kNumberType;
  if (name == "boolean") return kBooleanType;
  if (name == "null") return kNullType;
  if (name == "array") return kArrayType;
  return name == "object" ? kObjectType : kAnyType;
}

unsigned TypeOfValue(const Json& value) { return TypeNamed(value.type_name()); }

// Iterating over a string yields that string, as `type` needs.
unsigned UnionOver(const Json& list, const auto& types_of) {
  unsigned types = 0;
  for (const Json& item : list) types |= types_of(item);
  return list.empty() ? kAnyType : types;
}

unsigned Visit(const Json& root, const Json& schema, int& visits) {
  if (++visits > kMaxVisits) return kAnyType;
  const auto visit = [&](const Json& part) { return Visit(root, part, visits); };
  unsigned types =
      UnionOver(Member(schema, "type"), TypeNamed) & UnionOver(Member(schema, "enum"), TypeOfValue);
  if (schema.contains("const")) types &= TypeOfValue(schema["const"]);
  types &= UnionOver(Member(schema, "anyOf"), visit) & UnionOver(Member(schema, "oneOf"), visit);
  for (const Json& part : Member(schema, "allOf")) types &= visit(part);
  if (const Json* target = ResolveReference(root, Member(schema, "$ref"))) types &= visit(*target);
  return Member(schema, "nullable") == true ? types | kNullType : types;
}

// A reference is a URI, in which generators write the name Box<T> as Box%3CT%3E.
std::string PercentDecoded(std::string_view uri) {
  std::string text, byte;
  for (size_t at = 0; at < uri.size();) {
    const bool encoded =
        uri[at] == '%' && at + 2 < uri.size() && absl::HexStringToBytes(uri.substr(at + 1, 2), &byte);
    text += encoded ? byte[0] : uri[at];
    at += encoded ? 3 : 1;
  }
  return text;
}

// The schema of a property, which references may lead to.
const Json& PropertyOf(const Json& root, std::string_view name) {
  const Json* object = &root;
  for (int visits = 0; visits < kMaxVisits; ++visits) {
    const Json* target = ResolveReference(root, Member(*object, "$ref"));
    if (!target) break;
    object = target;
  }
  const Json& declared = Member(Member(*object, "properties"), name);
  return declared.is_null() ? Member(*object, "additionalProperties") : declared;
}

}  // namespace

const Json* FindFunction(const Json& tools, std::string_view name) {
  for (const Json& tool : tools) {
    if (Member(Member(tool, "function"), "name") == name) return &Member(tool, "function");
  }
  return nullptr;
}

const Json* ResolveReference(const Json& root, const Json& reference) {
  if (!reference.is_string() || !reference.get_ref<const std::string&>().starts_with('#')) return nullptr;
  try {
    return &root.at(Json::json_pointer(PercentDecoded(reference.get_ref<const std::string&>()).substr(1)));
  } catch (const Json::exception&) {
    return nullptr;
  }
}

unsigned TypesOf(const Json& root, const Json& schema) {
  int visits = 0;
  return Visit(root, schema, visits);
}

unsigned ParameterTypes(const Json& tools, std::string_view function, std::string_view parameter) {
  const Json* found = FindFunction(tools, function);
  if (!found) return kAnyType;
  const Json& root = Member(*found, "parameters");
  return TypesOf(root, PropertyOf(root, parameter));
}

}  // namespace mekong::coordinator
