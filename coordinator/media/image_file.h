// JPEG, PNG and WebP files. Errors are INVALID_ARGUMENT.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "coordinator/media/picture.h"

namespace mekong::coordinator {

// Reads only the header, so width and height may yet change places.
absl::StatusOr<Extent> MeasureImage(std::string_view file);

// Upright, and laid on white. Of an animation, the first frame. It takes up to 12 bytes for each pixel that
// MeasureImage has counted.
absl::StatusOr<Picture> DecodeImage(std::string_view file);

}  // namespace mekong::coordinator
