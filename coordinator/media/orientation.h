#pragma once

#include <string_view>

#include "coordinator/media/picture.h"

namespace mekong::coordinator {

inline constexpr std::string_view kExifPrefix("Exif\0\0", 6);

// Turns and mirrors a picture as its EXIF block says. A block that is empty or damaged says nothing.
Picture Upright(Picture picture, std::string_view exif);

}  // namespace mekong::coordinator
