#include "coordinator/media/orientation.h"

#include <algorithm>

namespace mekong::coordinator {
namespace {

// 1 to 8, from the first directory of a TIFF structure.
int ReadOrientation(std::string_view tiff) {
  constexpr int kOrientationTag = 0x112, kEntryBytes = 12, kValueOffset = 8;
  const bool little_endian = tiff.starts_with("II");
  const auto number = [&](size_t offset, int bytes) {
    size_t value = 0;
    for (int i = 0; i < bytes && offset + bytes <= tiff.size(); ++i) {
      value = value << 8 | static_cast<uint8_t>(tiff[offset + (little_endian ? bytes - 1 - i : i)]);
    }
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t i = 0; i < number(directory, 2); ++i) {
    const size_t entry = directory + 2 + i * kEntryBytes, value = number(entry + kValueOffset, 2);
    if (number(entry, 2) == kOrientationTag && value >= 1 && value <= 8) return value;
  }
  return 1;
}

}  // namespace

Picture Upright(Picture picture, std::string_view exif) {
  if (exif.starts_with(kExifPrefix)) exif.remove_prefix(kExifPrefix.size());
  const int orientation = ReadOrientation(exif);
  if (orientation == 1) return picture;

  // The stored picture is first transposed, and then mirrored.
  const bool transposed = orientation >= 5;
  const bool mirror_x = orientation % 4 >= 2, mirror_y = (orientation - 1) % 4 >= 2;
  Picture out(transposed ? Extent{picture.height, picture.width} : Extent(picture));
  for (int y = 0; y < out.height; ++y) {
    for (int x = 0; x < out.width; ++x) {
      const int u = mirror_x ? out.width - 1 - x : x, v = mirror_y ? out.height - 1 - y : y;
      const uint8_t* from = picture.Row(transposed ? u : v) + (transposed ? v : u) * Picture::kChannels;
      std::copy_n(from, Picture::kChannels, out.Row(y) + x * Picture::kChannels);
    }
  }
  return out;
}

}  // namespace mekong::coordinator
