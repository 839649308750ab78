// Finds the codes, scales and zeros that make up each quantised weight of safetensors files.
#pragma once

#include "checkpoint/safetensors/quantization_config.h"
#include "checkpoint/stored_tensor.h"

namespace mekong::checkpoint {

// Replaces each weight's parts by one tensor, which has a flaw if they do not agree.
void JoinQuantizedParts(const QuantizationConfig& config, StoredTensors& tensors);

// What messages call such a weight's type.
std::string TypeNameOf(const Scheme& scheme);

}  // namespace mekong::checkpoint
