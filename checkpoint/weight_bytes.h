#pragma once

#include <cstdint>

#include "checkpoint/config.h"
#include "proto/model.pb.h"

namespace mekong::checkpoint {

// What a rank's weights will take once loaded, from the config alone and without a device's padding.
int64_t WeightBytes(const Config& config, const wire::Shard& shard);

}  // namespace mekong::checkpoint
