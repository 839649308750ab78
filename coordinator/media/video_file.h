// Video files, read by the ffprobe and ffmpeg on PATH.
#pragma once

#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "coordinator/media/picture.h"
#include "process/confined.h"

namespace mekong::coordinator {

struct VideoOutline {
  Extent extent;  // as stored, so width and height may yet change places
  double frames_per_second = 0;
  std::vector<double> seconds;  // of each frame, from the first
};

// Reads the container alone.
absl::StatusOr<VideoOutline> OutlineVideo(std::string_view file, process::Interrupt interrupt);

// Gives the frames at these rising indices, upright. The last may be missing, since a container can count
// frames that are never shown.
absl::Status DecodeVideo(std::string_view file, const std::vector<int>& indices, process::Interrupt interrupt,
                         absl::FunctionRef<absl::Status(Picture)> take);

}  // namespace mekong::coordinator
