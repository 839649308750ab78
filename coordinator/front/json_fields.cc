#include "coordinator/front/json_fields.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "coordinator/front/field_error.h"
#include "coordinator/text/json.h"

namespace mekong::coordinator {
namespace {

using Json = nlohmann::ordered_json;

// 5.0 counts: some languages have no other kind of number.
std::optional<int32_t> ToInt(const Json& json) {
  if (!json.is_number()) return std::nullopt;
  const double value = json.get<double>();
  if (value != std::trunc(value) || std::abs(value) > std::numeric_limits<int32_t>::max())
    return std::nullopt;
  return value;
}

}  // namespace

absl::StatusOr<Json> ParseJsonObject(std::string_view field, std::string_view text) {
  absl::StatusOr<Json> json = ParseJson(text);
  if (!json.ok()) return FieldError(field, json.status().message());
  if (!json->is_object()) return FieldError(field, "must be a JSON object");
  return json;
}

JsonField::JsonField(const Json* json, std::string path, absl::Status& status)
    : json_(json == nullptr || json->is_null() ? nullptr : json), path_(std::move(path)), status_(&status) {}

bool JsonField::is_string() const { return json_ && json_->is_string(); }
bool JsonField::is_array() const { return json_ && json_->is_array(); }
bool JsonField::is_number() const { return json_ && json_->is_number(); }

void JsonField::Refuse(std::string_view cause) const {
  if (status_->ok()) *status_ = FieldError(path_, cause);
}

const JsonField& JsonField::Required() const {
  if (!json_) Refuse("is required");
  return *this;
}

bool JsonField::Expect(bool matches, std::string_view type) const {
  if (json_ && !matches) Refuse(absl::StrCat("must be ", type));
  return matches;
}

std::optional<bool> JsonField::Bool() const {
  if (!Expect(json_ && json_->is_boolean(), "true or false")) return std::nullopt;
  return json_->get<bool>();
}

std::optional<int32_t> JsonField::Int() const {
  if (!Expect(json_ && ToInt(*json_), "an integer of 32 bits")) return std::nullopt;
  return ToInt(*json_);
}

std::optional<uint64_t> JsonField::Bits() const {
  if (!Expect(json_ && json_->is_number_integer(), "an integer of 64 bits")) return std::nullopt;
  return json_->get<uint64_t>();
}

std::optional<float> JsonField::Number() const {
  if (!Expect(is_number(), "a number")) return std::nullopt;
  return std::clamp<double>(json_->get<double>(), -1e38, 1e38);
}

std::optional<std::string> JsonField::String() const {
  if (!Expect(is_string(), "a string")) return std::nullopt;
  return json_->get_ref<const std::string&>();
}

std::optional<std::string> JsonField::ObjectText() const {
  if (!Expect(json_ && json_->is_object(), "an object")) return std::nullopt;
  return Text();
}

std::string JsonField::Text() const { return json_ ? json_->dump() : "null"; }

std::vector<JsonField> JsonField::Items(size_t limit) const {
  std::vector<JsonField> items;
  if (!Expect(is_array(), "an array")) return items;
  if (!Expect(json_->size() <= limit, absl::StrCat("no longer than ", limit))) return items;
  for (const Json& item : *json_) {
    items.push_back(JsonField(&item, absl::StrCat(path_, "[", items.size(), "]"), *status_));
    items.back().Required();
  }
  return items;
}

std::vector<int32_t> JsonField::Ints() const {
  std::vector<int32_t> values;
  if (!Expect(is_array(), "an array of token ids")) return values;
  for (const Json& item : *json_) {
    const std::optional<int32_t> value = ToInt(item);
    if (!Expect(value.has_value(), "an array of token ids")) break;
    values.push_back(*value);
  }
  return values;
}

JsonField JsonField::Front() const {
  return {is_array() && !json_->empty() ? &json_->front() : nullptr, path_, *status_};
}

std::vector<std::string> JsonField::Keys() const {
  std::vector<std::string> keys;
  if (!Expect(json_ && json_->is_object(), "an object")) return keys;
  for (const auto& [key, value] : json_->get_ref<const Json::object_t&>()) keys.push_back(key);
  return keys;
}

std::string JsonField::PathOf(std::string_view key) const {
  return absl::StrCat(path_, path_.empty() ? "" : ".", Excerpt(key));
}

JsonField JsonField::operator[](std::string_view key) {
  if (Expect(json_ && json_->is_object(), "an object")) {
    if (const auto found = json_->find(key); found != json_->end()) {
      known_.push_back(found.key());
      return {&*found, PathOf(key), *status_};
    }
  }
  return {nullptr, PathOf(key), *status_};
}

void JsonField::RefuseUnknownMembers() const {
  if (!json_ || !json_->is_object()) return;
  for (const auto& [key, value] : json_->get_ref<const Json::object_t&>()) {
    if (!value.is_null() && std::ranges::count(known_, key) == 0) {
      return JsonField(&value, PathOf(key), *status_).Refuse("is not a parameter that this server supports");
    }
  }
}

}  // namespace mekong::coordinator
