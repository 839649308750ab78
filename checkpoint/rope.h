// A config's rotary settings, turned into frequencies.
#pragma once

#include <vector>

#include "checkpoint/json_file.h"
#include "proto/model.pb.h"

namespace mekong::checkpoint {

inline constexpr int kMaxPositions = 1 << 24;  // fp32 holds every position up to here

// Sets the shape's rope, and raises its max_positions under YaRN. Each setting comes from the first of
// `sections` that has it, or else from the `config` around them, where older files keep it. Errors are left
// in the objects.
void ReadRope(const std::vector<JsonObject>& sections, const JsonObject& config, bool partial,
              wire::ModelShape& shape);

}  // namespace mekong::checkpoint
