#include "coordinator/text/grammar/schema_grammar.h"

#include <map>
#include <nlohmann/json.hpp>
#include <ranges>

#include "coordinator/text/grammar/refusal.h"
#include "coordinator/text/grammar/scalar_grammar.h"
#include "coordinator/text/grammar/schema_algebra.h"
#include "coordinator/text/tool_schema.h"

namespace mekong::coordinator::grammar {
namespace {

constexpr int kMaxSchemaDepth = 256;  // through references too
constexpr std::string_view kComma = R"(", ")", kColon = R"(": ")";

enum class Form {
  kJson,
  kParameter,   // one value of an XML call
  kParameters,  // all of them
};

// Without `type`, the keywords that are there say what is meant.
Json TypeNames(const Json& schema) {
  if (schema.contains("type")) return schema["type"];
  const auto has = [&](std::initializer_list<std::string_view> keywords) {
    return std::ranges::any_of(keywords, [&](std::string_view keyword) { return schema.contains(keyword); });
  };
  if (has({"properties", "required", "additionalProperties"})) return "object";
  if (has({"items", "prefixItems"})) return "array";
  return {"string", "number", "boolean", "null", "array", "object"};
}

bool HasType(const Json& value, const Json& names) {
  const bool whole = value.is_number() && value == std::floor(value.get<double>());
  return Lists(names, value.type_name()) || (whole && Lists(names, "integer"));
}

Json OrAnything(const Json& schema) { return schema.is_null() ? Json(true) : schema; }

class SchemaWriter {
 public:
  SchemaWriter(const Json& root, Rules& rules) : root_(root), rules_(rules) {}

  std::string Write(const Json& given, Form form) {
    if (++depth_ > kMaxSchemaDepth) Refuse("the schema is nested deeper than ", kMaxSchemaDepth);
    Json schema = Assertions(given);
    std::string expression;
    if (schema.empty()) {
      expression = Recursive("any", form, [&] { return WriteTypes(schema, form); });
    } else if (schema.contains("$ref")) {
      expression = Recursive(schema.dump(), form, [&] { return Write(Inlined(schema), form); });
    } else if (schema.contains("allOf")) {
      expression = WriteIntersection(std::move(schema), form);
    } else if (schema.contains("anyOf") || schema.contains("oneOf")) {
      expression = WriteUnion(std::move(schema), form);
    } else if (schema.contains("const") || schema.contains("enum")) {
      expression = WriteValues(schema, form);
    } else {
      expression = WriteTypes(schema, form);
    }
    --depth_;
    return expression;
  }

 private:
  std::string Recursive(std::string key, Form form, const auto& write) {
    const auto [entry, is_new] = recursive_.try_emplace({std::move(key), form}, rules_.Reserve());
    if (is_new) rules_.Define(entry->second, write());
    return entry->second;
  }

  // With what it refers to in place of its `$ref`.
  Json Inlined(Json schema) const {
    for (int hops = 0; schema.contains("$ref"); ++hops) {
      if (hops == kMaxSchemaDepth) Refuse("`$ref` leads to itself");
      const Json target = Assertions(Dereference(root_, schema["$ref"]));
      schema.erase("$ref");
      schema = Intersect(target, schema);
    }
    return schema;
  }

  std::string WriteIntersection(Json schema, Form form) {
    const Json parts = ListOf(schema, "allOf");
    schema.erase("allOf");
    if (schema.empty() && parts.size() == 1) return Write(parts[0], form);
    for (const Json& part : parts) schema = Intersect(std::move(schema), Inlined(Assertions(part)));
    return Write(schema, form);
  }

  std::string WriteUnion(Json schema, Form form) {
    const std::string keyword = schema.contains("oneOf") ? "oneOf" : "anyOf";
    const Json arms = ListOf(schema, keyword);
    schema.erase(keyword);
    std::vector<std::string> alternatives;
    for (size_t i = 0; i < arms.size(); ++i) {
      for (size_t j = 0; keyword == "oneOf" && j < i; ++j) {
        if (!AreExclusive(root_, arms[i], arms[j]))
          Refuse("`oneOf` cannot be enforced where a value may fit two of its schemas; use `anyOf`");
      }
      const Json arm = Intersect(schema, Assertions(arms[i]));
      if (Member(arm, "type") != Json::array()) alternatives.push_back(Write(arm, form));
    }
    if (alternatives.empty()) Refuse("`", keyword, "` allows no value");
    return rules_.AnyOf(alternatives);
  }

  std::string WriteValues(const Json& schema, Form form) {
    for (const auto& [keyword, unused] : schema.items()) {
      if (keyword != "const" && keyword != "enum" && keyword != "type" && keyword != "format") {
        Refuse("`", keyword, "` cannot be enforced together with `enum` or `const`");
      }
    }
    if (form == Form::kParameters) Refuse("a tool's parameters cannot be an `enum` or `const`");
    const Json values = schema.contains("const") ? Json::array({schema["const"]}) : ListOf(schema, "enum");
    std::vector<std::string> alternatives;
    for (const Json& value : values) {
      if (schema.contains("type") && !HasType(value, schema["type"])) continue;
      if (schema.contains("const") && schema.contains("enum") && !Lists(schema["enum"], value)) continue;
      alternatives.push_back(
          Literal(form == Form::kParameter && value.is_string() ? value.get<std::string>() : value.dump()));
    }
    if (alternatives.empty()) Refuse("`enum` or `const` allows no value");
    return Ended(rules_.AnyOf(alternatives), form);
  }

  static std::string Ended(const std::string& value, Form form) {
    return form == Form::kParameter ? Seq(value, Literal(kParameterEnd)) : value;
  }

  std::string WriteTypes(const Json& schema, Form form) {
    if (form == Form::kParameters) return WriteMembers(schema, form);
    const Spelling spelling = form == Form::kJson ? Spelling::kJson : Spelling::kParameter;
    // A bare string takes in every other value.
    if (schema.empty() && form == Form::kParameter) return StringGrammar(schema, spelling, rules_);
    std::vector<std::string> alternatives;
    for (const Json& type : TypeNames(schema)) {
      alternatives.push_back(type == "string" ? StringGrammar(schema, spelling, rules_)
                                              : Ended(WriteType(schema, type), form));
    }
    if (alternatives.empty()) Refuse("`type` allows no value");
    return rules_.AnyOf(alternatives);
  }

  std::string WriteType(const Json& schema, const Json& type) {
    if (type == "null") return Literal("null");
    if (type == "boolean") return rules_.AnyOf({Literal("true"), Literal("false")});
    if (type == "integer") return IntegerGrammar(schema, rules_);
    if (type == "number") return NumberGrammar(schema, rules_);
    if (type == "array") return rules_.Add(Seq(Literal("["), WriteItems(schema), Literal("]")));
    if (type == "object")
      return rules_.Add(Seq(Literal("{"), WriteMembers(schema, Form::kJson), Literal("}")));
    Refuse("`type` cannot be ", type.dump().substr(0, 40));
  }

  std::string Repeated(const std::string& item, std::string_view separator, Counts counts) {
    if (counts.max == 0) return std::string(kEmpty);
    const Counts more = {std::max<int64_t>(counts.min - 1, 0), counts.max - (counts.max < kUnbounded)};
    const std::string some =
        more.max == 0 ? item : Seq(item, rules_.Add(Seq(separator, item)) + Quantifier(more));
    return counts.min > 0 ? some : rules_.AnyOf({some, std::string(kEmpty)});
  }

  // Draft 7 spells prefixItems and items as items and additionalItems. A tuple is written whole.
  std::string WriteItems(const Json& schema) {
    const bool draft7 = Member(schema, "items").is_array();
    const Json& prefix = ListOf(schema, draft7 ? "items" : "prefixItems");
    const Json& rest = Member(schema, draft7 ? "additionalItems" : "items");
    Counts counts = CountsOf(schema, "minItems", "maxItems");
    const int64_t fixed = std::min<int64_t>(prefix.size(), counts.max);
    counts = {std::max<int64_t>(counts.min - fixed, 0),
              counts.max < kUnbounded ? counts.max - fixed : kUnbounded};
    if (rest == false || (rest.is_null() && fixed > 0)) counts.max = counts.min;

    std::string head;
    for (int64_t i = 0; i < fixed; ++i) head += Seq("", i > 0 ? kComma : "", Write(prefix[i], Form::kJson));
    if (counts.max == 0) return head;
    const std::string item = Write(OrAnything(rest), Form::kJson);
    return fixed == 0 ? Repeated(item, kComma, counts)
                      : Seq(head, rules_.Add(Seq(kComma, item)) + Quantifier(counts));
  }

  std::string WriteMembers(const Json& schema, Form form) {
    const Json& properties = Member(schema, "properties");
    if (!properties.is_null() && !properties.is_object()) Refuse("`properties` must be an object");
    const bool open = properties.is_null() || schema.contains("additionalProperties") ||
                      schema.contains("patternProperties");
    const bool declares = !properties.empty() || !ListOf(schema, "required").empty();
    return declares || !open ? WriteDeclared(schema, form) : WriteDictionary(schema, form);
  }

  std::string WriteMember(const std::string& key, const Json& value, Form form) {
    if (form == Form::kJson) return Seq(key, kColon, Write(value, form));
    return Seq(Literal("<parameter="), key, Literal(">\n"), Write(value, Form::kParameter), Literal("\n"));
  }

  Json DeclaredProperties(const Json& schema) const {
    Json properties = Member(schema, "properties");
    if (schema.contains("patternProperties"))
      Refuse("`patternProperties` cannot be enforced together with `properties` or `required`");
    for (const Json& name : ListOf(schema, "required")) {
      if (!name.is_string()) Refuse("`required` must list names");
      if (!properties.contains(name))
        properties[name.get<std::string>()] = OrAnything(Member(schema, "additionalProperties"));
    }
    const Json names = Inlined(Assertions(OrAnything(Member(schema, "propertyNames"))));
    for (const auto& [name, unused] : properties.items()) {
      const bool fits = names.size() == names.count("type") + Lists(Member(names, "enum"), name);
      if (!fits) Refuse("`propertyNames` cannot be enforced together with `properties` or `required`");
    }
    return properties;
  }

  // From the last member to the first: `first` is for when none has been written yet, `rest` for after a
  // comma is due.
  std::string WriteDeclared(const Json& schema, Form form) {
    const Json properties = DeclaredProperties(schema);
    const std::string_view separator = form == Form::kJson ? kComma : "";
    std::string first(kEmpty), rest(kEmpty);
    Counts members = {0, 0};
    for (auto entry = properties.rbegin(); entry != properties.rend(); ++entry) {
      const bool always = IsAlwaysWritten(root_, schema, entry.key());
      if (!always && entry.value() == false) continue;
      members = {members.min + always, members.max + 1};
      const std::string key = Literal(form == Form::kJson ? Literal(entry.key()) : entry.key());
      const std::string member = WriteMember(key, entry.value(), form);
      if (!always) rest = rules_.Add(rest);
      first = always ? Seq(member, rest) : rules_.AnyOf({Seq(member, rest), first});
      rest = always ? Seq(separator, member, rest) : rules_.AnyOf({Seq(separator, member, rest), rest});
    }
    const Counts allowed = CountsOf(schema, "minProperties", "maxProperties");
    if (members.min < allowed.min || members.max > allowed.max)
      Refuse("`minProperties` and `maxProperties` cannot be enforced over optional properties");
    return form == Form::kJson ? first : rest;
  }

  std::string WriteDictionary(const Json& schema, Form form) {
    Json keys = Intersect({{"type", "string"}}, Assertions(OrAnything(Member(schema, "propertyNames"))));
    Json values = OrAnything(Member(schema, "additionalProperties"));
    if (const Json& patterns = Member(schema, "patternProperties"); !patterns.empty()) {
      if (!patterns.is_object() || patterns.size() > 1)
        Refuse("`patternProperties` can be enforced for one pattern only");
      keys = Intersect(keys, {{"pattern", patterns.begin().key()}});
      values = patterns.front();
    }
    const Counts counts = CountsOf(schema, "minProperties", "maxProperties");
    if (counts.min > 1) Refuse("`minProperties` above 1 cannot be enforced, since a key may repeat");
    if (values == false && counts.min == 0) return std::string(kEmpty);
    if (form == Form::kJson) return Repeated(WriteMember(Write(keys, form), values, form), kComma, counts);
    if (keys.size() > 1)
      Refuse("`propertyNames` and `patternProperties` cannot be enforced on a tool's parameters");
    return Repeated(WriteMember(RegexGrammar("[A-Za-z0-9_.-]+", rules_), values, form), "", counts);
  }

  const Json& root_;
  Rules& rules_;
  std::map<std::pair<std::string, Form>, std::string> recursive_;  // the names of their rules
  int depth_ = 0;
};

}  // namespace

std::string JsonGrammar(const Json& schema, Rules& rules) {
  return SchemaWriter(schema, rules).Write(schema, Form::kJson);
}

std::string ParametersGrammar(const Json& schema, Rules& rules) {
  return SchemaWriter(schema, rules).Write(schema, Form::kParameters);
}

}  // namespace mekong::coordinator::grammar
