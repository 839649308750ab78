#include "checkpoint/locate.h"

#include "absl/strings/str_cat.h"
#include "checkpoint/hub.h"
#include "checkpoint/json_file.h"

namespace mekong::checkpoint {

namespace fs = std::filesystem;

absl::StatusOr<fs::path> Locate(std::string_view model, const LocateOptions& options) {
  std::error_code error;
  // The source tree has a folder demo/, which is not itself a checkpoint.
  if (model == "demo" && !fs::exists("demo/config.json", error)) {
    const fs::path program = fs::read_symlink("/proc/self/exe", error);
    return program.parent_path().parent_path() / "share/mekong/demo";
  }
  if (fs::is_directory(model, error)) return fs::absolute(model);
  if (fs::exists(model, error)) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(model), " is a file: name the folder that holds config.json and the safetensors files"));
  }
  if (!IsHubId(model)) {
    return absl::NotFoundError(
        absl::StrCat(Quoted(model), " is neither a folder nor a hub id such as OWNER/NAME"));
  }
  absl::StatusOr<fs::path> folder = FetchFromHub(model, options);
  if (folder.ok()) return folder;
  return absl::Status(
      folder.status().code(),
      absl::StrCat(model, " is not a folder, and cannot be downloaded: ", folder.status().message()));
}

}  // namespace mekong::checkpoint
