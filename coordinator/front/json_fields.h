#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace mekong::coordinator {

// Within the limits of ParseJson. An error names `field`.
absl::StatusOr<nlohmann::ordered_json> ParseJsonObject(std::string_view field, std::string_view text);

// A value of a client's JSON, with its path. Null and absent are alike. A value of the wrong type reads as
// absent and sets the shared status, which keeps the first error; so a reader checks once, at its end.
class JsonField {
 public:
  // `json` and `status` must outlive it and all that it gives.
  JsonField(const nlohmann::ordered_json& json, absl::Status& status) : JsonField(&json, "", status) {}

  explicit operator bool() const { return json_ != nullptr; }
  bool is_string() const;
  bool is_array() const;
  bool is_number() const;

  std::optional<bool> Bool() const;
  std::optional<int32_t> Int() const;
  std::optional<uint64_t> Bits() const;  // any 64-bit integer
  std::optional<float> Number() const;
  std::optional<std::string> String() const;
  std::optional<std::string> ObjectText() const;
  std::string Text() const;  // as compact JSON
  // Of an array. Too many are an error.
  std::vector<JsonField> Items(size_t limit) const;
  std::vector<int32_t> Ints() const;
  std::vector<std::string> Keys() const;
  // An array's first item, which may be absent.
  JsonField Front() const;

  // A member of an object, which thereby counts as known.
  JsonField operator[](std::string_view key);
  void RefuseUnknownMembers() const;
  const JsonField& Required() const;
  void Refuse(std::string_view cause) const;

 private:
  JsonField(const nlohmann::ordered_json* json, std::string path, absl::Status& status);

  bool Expect(bool matches, std::string_view type) const;
  std::string PathOf(std::string_view key) const;

  const nlohmann::ordered_json* json_;
  std::string path_;
  absl::Status* status_;
  std::vector<std::string_view> known_;  // views of the JSON's own keys
};

}  // namespace mekong::coordinator
