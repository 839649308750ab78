// The tensors of a folder's safetensors files.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "checkpoint/stored_tensor.h"

namespace mekong::checkpoint {

inline constexpr char kWeightsFile[] = "model.safetensors";
inline constexpr char kIndexFile[] = "model.safetensors.index.json";

// The names of the files with the weights: those of the folder's index, or else model.safetensors, which
// `has_single` says is there or on its way. None can lead out of the folder.
absl::StatusOr<std::set<std::string>> WeightFiles(const std::filesystem::path& folder, bool has_single);

// Opens those files and checks their headers. A quantised weight is one tensor, whatever its parts.
absl::StatusOr<StoredTensors> OpenSafetensors(const std::filesystem::path& folder);

}  // namespace mekong::checkpoint
