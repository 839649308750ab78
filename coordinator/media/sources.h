// The bytes behind a client's URL, from the places that the operator allows.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/media/options.h"
#include "process/confined.h"
#include "process/file.h"

namespace mekong::coordinator {

// Thread-safe.
class MediaSources {
 public:
  static absl::StatusOr<MediaSources> Create(const MediaOptions& options);

  // Whether Load will finish without waiting for a disk or a network.
  static bool IsInline(std::string_view url);
  // More than `room` bytes are an error.
  absl::StatusOr<std::string> Load(std::string_view url, int64_t room, process::Interrupt interrupt) const;

 private:
  absl::StatusOr<std::string> ReadLocal(const std::filesystem::path& path, int64_t room) const;

  std::vector<std::string> hosts_;  // in lower case
  std::optional<process::File> folder_;
  std::vector<std::filesystem::path> folder_names_;  // as given, and with links resolved
};

absl::Status TooManyMediaBytes();

}  // namespace mekong::coordinator
