#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"

namespace mekong::process {

inline constexpr int64_t kMaxReadBytes = int64_t{128} << 20;

// A regular file of at most kMaxReadBytes.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);

// Unlike exists(), also true of a broken link, so that it is reported and not passed over.
inline bool IsNamed(const std::filesystem::path& path) {
  std::error_code ignored;
  return exists(symlink_status(path, ignored));
}

// An open file descriptor, and the path for messages.
class File {
 public:
  static absl::StatusOr<File> Open(const std::filesystem::path& path, int flags) {
    // O_NONBLOCK does nothing to a regular file, and keeps a pipe in its place from hanging us.
    const int descriptor = open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666);
    if (descriptor < 0) return absl::ErrnoToStatus(errno, "cannot open " + path.string());
    return File(descriptor, path);
  }
  File(File&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  int descriptor() const { return descriptor_; }
  const std::string& path() const { return path_; }
  int64_t Size() const { return lseek(descriptor_, 0, SEEK_END); }

  // Exactly `bytes`. Several threads may read at once.
  absl::Status Read(int64_t offset, int64_t bytes, void* out) const {
    for (int64_t done = 0; done < bytes;) {
      const ssize_t count = pread(descriptor_, static_cast<char*>(out) + done, bytes - done, offset + done);
      if (count == 0) return absl::DataLossError(path_ + " is truncated");
      if (count < 0 && errno != EINTR) return absl::ErrnoToStatus(errno, "cannot read " + path_);
      if (count > 0) done += count;
    }
    return absl::OkStatus();
  }

  absl::Status Write(int64_t offset, std::string_view bytes) const {
    for (size_t done = 0; done < bytes.size();) {
      const ssize_t count = pwrite(descriptor_, bytes.data() + done, bytes.size() - done, offset + done);
      if (count < 0 && errno != EINTR) return absl::ErrnoToStatus(errno, "cannot write " + path_);
      if (count > 0) done += count;
    }
    return absl::OkStatus();
  }

 private:
  File(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {}

  int descriptor_;
  std::string path_;
};

}  // namespace mekong::process
