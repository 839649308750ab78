// A GGUF file's tensors under the names, and in the shapes and order, that transformers gives them.
#pragma once

#include "absl/status/statusor.h"
#include "checkpoint/container.h"
#include "checkpoint/stored_tensor.h"

namespace mekong::checkpoint {

// One that Mekong does not know keeps its name, for CheckTensors to refuse.
absl::StatusOr<StoredTensors> OpenGgufTensors(const Location& location);

}  // namespace mekong::checkpoint
