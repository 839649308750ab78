#pragma once

#include <cstdint>
#include <vector>

namespace mekong::coordinator {

struct Extent {
  int width = 0;
  int height = 0;

  int64_t Area() const { return int64_t{width} * height; }
};

struct Picture : Extent {
  static constexpr int kChannels = 3;

  explicit Picture(Extent extent) : Extent(extent), rgb(Area() * kChannels) {}

  uint8_t* Row(int64_t y) { return rgb.data() + y * width * kChannels; }
  const uint8_t* Row(int64_t y) const { return rgb.data() + y * width * kChannels; }

  std::vector<uint8_t> rgb;
};

}  // namespace mekong::coordinator
