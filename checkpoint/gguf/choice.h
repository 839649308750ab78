// Which of the GGUF files in a folder or a repository make up a model. Only their names are looked at.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/locate.h"

namespace mekong::checkpoint {

// Relative paths, such as "Q4_K_M/Name-Q4_K_M-00001-of-00002.gguf". Other kinds of file are passed over.
using FileNames = std::set<std::string>;

// The folder's files, and those of folders within that are named for a type or, if `deep`, of all.
FileNames ListFiles(const std::filesystem::path& folder, bool deep = false);
// The folder whose list has `file` and its vision tower.
std::filesystem::path ListedFolder(const std::filesystem::path& file);

// Whether there are GGUF models, and either no safetensors or a `tag`.
bool WantsGguf(const FileNames& files, std::string_view tag);

// The parts of the one model that has `tag`: a type such as Q4_K_M, a file's name, or nothing.
absl::StatusOr<std::vector<std::string>> ChooseModel(const FileNames& files, std::string_view tag);

// The vision tower that `options` ask for, or else the one that plainly belongs to `model`. Empty if there is
// none. Where `options.mmproj` is a file on this host, the result is its absolute path.
absl::StatusOr<std::string> ChooseTower(const FileNames& files, const std::string& model,
                                        const LocateOptions& options);

}  // namespace mekong::checkpoint
