// A GGUF file's metadata as the JSON files that it was made from, so that one reader checks both.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/container.h"
#include "checkpoint/gguf/file.h"

namespace mekong::checkpoint {

// As ReadSettings. Messages about the result name the GGUF keys.
absl::StatusOr<JsonObject> ReadGgufSettings(const Location& location, std::string_view name);

// config.json, without a vision tower.
absl::StatusOr<JsonObject> GgufTextConfig(const std::vector<GgufFile>& parts);

}  // namespace mekong::checkpoint
