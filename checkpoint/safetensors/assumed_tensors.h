// The tensors that a config promises, for planning before they are downloaded.
#pragma once

#include "absl/status/statusor.h"
#include "checkpoint/config.h"
#include "checkpoint/stored_tensor.h"

namespace mekong::checkpoint {

// Adds to `known` those that it lacks or cannot read. They have shapes and formats, and no values.
absl::StatusOr<StoredTensors> AssumeTensors(const Config& config, StoredTensors known);

}  // namespace mekong::checkpoint
