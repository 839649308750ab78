#pragma once

#include "absl/status/status.h"
#include "checkpoint/stored_tensor.h"
#include "proto/model.pb.h"

namespace mekong::checkpoint {

// Names the first tensor that the whole model lacks, has in a wrong shape or type, or would leave unread.
// The vision tower, and an MTP head that is not served, may hold anything.
absl::Status CheckTensors(const wire::ModelShape& shape, const StoredTensors& stored);

}  // namespace mekong::checkpoint
