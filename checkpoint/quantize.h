// --quantize: which weights are narrowed as they are loaded, and to what.
#pragma once

#include <array>
#include <string_view>

#include "absl/status/status.h"
#include "checkpoint/stored_tensor.h"
#include "proto/model.pb.h"

namespace mekong::checkpoint {

inline constexpr std::array<const char*, 3> kQuantizeModes = {"fp8", "int8", "int4"};

// Changes the encodings of the tensors that the files hold in 16 or 32 bits; an empty mode changes none. A
// value's code is the same on whichever rank it lies.
absl::Status Quantize(const wire::ModelShape& shape, std::string_view mode, StoredTensors& stored);

}  // namespace mekong::checkpoint
