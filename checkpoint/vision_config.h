// The vision tower's part of config.json.
#pragma once

#include "absl/status/status.h"
#include "checkpoint/container.h"
#include "proto/model.pb.h"

namespace mekong::checkpoint {

// Adds the tower to the text model's `shape`, if the config has one.
absl::Status ReadVisionConfig(const Location& location, wire::ModelShape& shape);

// Attention takes heads of 64, 96 or 128, and products take columns by the 64. Each half of a smaller head is
// padded with zeros as it is loaded.
inline int PaddedHeadSize(const wire::ModelShape::Vision& vision) {
  const int size = vision.width() / vision.heads();
  return size <= 64 ? 64 : size <= 96 && vision.heads() % 2 == 0 ? 96 : 128;
}

}  // namespace mekong::checkpoint
