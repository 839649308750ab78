// From what the user typed after --model to files on this host.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "checkpoint/container.h"

namespace mekong::checkpoint {

struct LocateOptions {
  std::string revision = "main";  // of a hub model: a branch, a tag or a commit
  bool config_only = false;       // download config.json, or the headers of GGUF files, and nothing else
  bool vision = true;             // look for a GGUF model's vision tower
  std::string mmproj;             // that tower: a file, or the name of one that lies with the model
};

// `model` is a folder, a GGUF file, `demo` or a hub id, tried in that order. After a folder or a hub id, a
// colon and a type such as Q4_K_M choose among GGUF files. What the Hugging Face cache lacks of a hub model
// is downloaded, with a progress bar on standard error. The result is absolute.
absl::StatusOr<Location> Locate(std::string_view model, const LocateOptions& options = {});

}  // namespace mekong::checkpoint
