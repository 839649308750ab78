// The quantization_config of a config.json.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/json_file.h"

namespace mekong::checkpoint {

// How some modules' weights are quantised.
struct Scheme {
  bool fp8 = false;
  int bits = 8;
  int64_t group = 0;  // the columns that share a scale; 0 is all
  bool symmetric = true;
};

// A weight is quantised exactly when its scales are stored, whatever the rules say. They tell what the shapes
// leave open, and what to expect of files that have not been downloaded.
struct QuantizationConfig {
  enum class Method { kNone, kFp8, kGptq, kAwq, kCompressedTensors };

  struct Rule {
    // Names, which cover what lies within, or "re:" and a pattern for the start of a name. None is all but
    // the embedding.
    std::vector<std::string> modules;
    std::optional<Scheme> scheme;  // none leaves them as they are
  };

  Method method = Method::kNone;
  std::vector<Rule> rules;  // the first that matches holds
  bool zeros_less_one = false;
  bool may_reorder = false;  // columns may have been grouped by their activations
};

// Of config.json's root or its text_config. What Mekong would not honour is refused in `root`.
QuantizationConfig ReadQuantization(const JsonObject& root);

// Of the folder's config.json, if there is one.
absl::StatusOr<QuantizationConfig> ReadQuantizationConfig(const std::filesystem::path& folder);

}  // namespace mekong::checkpoint
