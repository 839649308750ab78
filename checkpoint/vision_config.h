// The vision tower's part of config.json.
#pragma once

#include "absl/status/status.h"
#include "checkpoint/container.h"
#include "proto/model.pb.h"

namespace mekong::checkpoint {

// Adds the tower to the text model's `shape`, if the config has one.
absl::Status ReadVisionConfig(const Location& location, wire::ModelShape& shape);

// Attention takes heads of 64 or 128. Each half of a smaller head is padded with zeros as it is loaded.
inline int PaddedHeadSize(const wire::ModelShape::Vision& vision) {
  return vision.width() / vision.heads() <= 64 ? 64 : 128;
}

}  // namespace mekong::checkpoint
