#include "process/file.h"

#include <fstream>

#include "absl/strings/str_cat.h"

namespace mekong::process {

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path) {
  std::error_code error;
  const auto size = std::filesystem::file_size(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), absl::StrCat("cannot read ", path.string()));
  if (size > kMaxReadBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat(path.string(), " is larger than the limit of ", kMaxReadBytes >> 20, " MiB"));
  }
  std::string text(size, '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file.read(text.data(), size)) {
    return absl::ErrnoToStatus(errno != 0 ? errno : EIO, absl::StrCat("cannot read ", path.string()));
  }
  return text;
}

}  // namespace mekong::process
