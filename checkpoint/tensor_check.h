#pragma once

#include "absl/status/status.h"
#include "checkpoint/stored_tensor.h"
#include "proto/model.pb.h"

namespace mekong::checkpoint {

// Names the first tensor that the whole model lacks, has in a wrong shape or type, or would leave unread.
// The vision tower, and an MTP head that is not served, may hold anything.
absl::Status CheckTensors(const wire::ModelShape& shape, const StoredTensors& stored);

// After CheckTensors, names a vector that holds what no converter could have folded it into. This finds the
// zeros at the end of a download that reserved its space and then stopped.
absl::Status CheckFoldedVectors(const wire::ModelShape& shape, const StoredTensors& stored);

}  // namespace mekong::checkpoint
