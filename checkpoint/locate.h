// From what the user typed after --model to a folder on this host.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace mekong::checkpoint {

struct LocateOptions {
  std::string revision = "main";  // of a hub model: a branch, a tag or a commit
  bool config_only = false;       // download config.json and nothing else
};

// `model` is a folder, `demo` or a hub id, tried in that order. What the Hugging Face cache lacks of a hub
// model is downloaded, with a progress bar on standard error. The result is absolute.
absl::StatusOr<std::filesystem::path> Locate(std::string_view model, const LocateOptions& options = {});

}  // namespace mekong::checkpoint
