// What an operator chooses about images and video, and the limits that hold on every server.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace mekong::coordinator {

struct MediaOptions {
  std::optional<int> max_image_tokens;     // also of a pair of frames
  std::vector<std::string> allowed_hosts;  // HOST, for its scheme's own port, or HOST:PORT
  std::filesystem::path allowed_folder;    // empty is none
};

// Of one request.
inline constexpr int kMaxAttachments = 1024;
inline constexpr int kMaxListedFrames = 4096;
inline constexpr int64_t kMaxMediaFileBytes = 512 << 20;
inline constexpr int64_t kMaxRequestPixels = 8'000'000'000;  // of its image files, before resizing
inline constexpr int kMaxMediaSeconds = 600;

// Of one file.
inline constexpr int64_t kMaxImagePixels = 200'000'000;
inline constexpr int kMaxAspectRatio = 200;
inline constexpr int64_t kMaxFramePixels = 40'000'000;
inline constexpr int kMaxVideoFrames = 1'000'000;
inline constexpr int64_t kMaxVideoPixels = 250'000'000'000;

// Of all open requests, after resizing.
inline constexpr int64_t kMaxHeldPixelBytes = int64_t{4} << 30;

}  // namespace mekong::coordinator
