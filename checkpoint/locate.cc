#include "checkpoint/locate.h"

#include <fstream>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "checkpoint/gguf/choice.h"
#include "checkpoint/gguf/file.h"
#include "checkpoint/hub/hub.h"
#include "process/quoted.h"

namespace mekong::checkpoint {
namespace {

using process::Quoted;

namespace fs = std::filesystem;

absl::StatusOr<Location> Explained(absl::StatusOr<Location> location, const auto&... words) {
  if (location.ok()) return location;
  return absl::Status(location.status().code(), absl::StrCat(words..., location.status().message()));
}

absl::StatusOr<Location> WithTower(const fs::path& folder, const std::string& model,
                                   const LocateOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const std::string tower, ChooseTower(ListFiles(folder), model, options));
  Location location(folder / model);
  if (!tower.empty()) location.mmproj = folder / tower;
  return location;
}

// Some tools keep GGUF files under their hashes.
absl::StatusOr<Location> LocateFile(const fs::path& file, const LocateOptions& options) {
  std::string start(kGgufMagic.size(), '\0');
  if (std::error_code ignored; is_regular_file(file, ignored))
    std::ifstream(file).read(start.data(), start.size());
  if (file.extension() != ".gguf" && start != kGgufMagic) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(file.native()),
        " is a file, and not GGUF: name the folder that holds config.json and the safetensors files"));
  }
  const fs::path whole = fs::absolute(file), folder = ListedFolder(whole);
  return WithTower(folder, whole.lexically_relative(folder), options);
}

absl::StatusOr<Location> LocateInFolder(const fs::path& folder, std::string_view tag,
                                        const LocateOptions& options) {
  const FileNames files = ListFiles(folder);
  if (!WantsGguf(files, tag)) return folder;
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> parts, ChooseModel(files, tag));
  return LocateFile(folder / parts.front(), options);
}

absl::StatusOr<Location> Find(std::string_view model, const LocateOptions& options) {
  std::error_code error;
  // The source tree has a folder demo/, which is not itself a checkpoint.
  if (model == "demo" && !fs::exists("demo/config.json", error)) {
    const fs::path program = fs::read_symlink("/proc/self/exe", error);
    return program.parent_path().parent_path() / "share/mekong/demo";
  }
  std::string_view place = model, tag;
  if (fs::exists(model, error)) {
    if (!fs::is_directory(model, error)) return LocateFile(model, options);
  } else if (const size_t colon = model.rfind(':'); colon != model.npos) {
    place = model.substr(0, colon), tag = model.substr(colon + 1);
  }
  if (fs::is_directory(place, error)) {
    return Explained(LocateInFolder(fs::absolute(place), tag, options), Quoted(place), ": ");
  }
  if (place.ends_with(".gguf")) return absl::NotFoundError(absl::StrCat("there is no file ", Quoted(model)));
  if (!IsHubId(place)) {
    return absl::NotFoundError(
        absl::StrCat(Quoted(model), " is neither a folder nor a hub id such as OWNER/NAME"));
  }
  return Explained(FetchFromHub(place, tag, options), place, " is not a folder, and cannot be downloaded: ");
}

}  // namespace

absl::StatusOr<Location> Locate(std::string_view model, const LocateOptions& options) {
  ABSL_ASSIGN_OR_RETURN(Location location, Find(model, options));
  if (options.mmproj.empty() || location.IsGguf()) return location;
  return absl::InvalidArgumentError(
      absl::StrCat("--mmproj goes only with a GGUF model, which ", Quoted(model), " is not"));
}

}  // namespace mekong::checkpoint
