// config.json, in the shapes that Qwen publishes and that transformers saves.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "checkpoint/container.h"
#include "checkpoint/safetensors/quantization_config.h"
#include "proto/model.pb.h"

namespace mekong::checkpoint {

// What the config claims. Whether the MTP head and the scales exist, only the tensors can tell.
struct Config {
  std::string model_type;
  wire::ModelShape shape;
  QuantizationConfig quantization;
};

// Refuses, by name, any architecture or setting that Mekong would not honour. `rope_scaling` is as in
// OpenOptions.
absl::StatusOr<Config> ReadConfig(const Location& location, std::string_view rope_scaling = {});
absl::StatusOr<Config> ParseConfig(const JsonObject& root, std::string_view rope_scaling = {});

}  // namespace mekong::checkpoint
