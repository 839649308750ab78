#pragma once

#include <memory>

#include "worker/arena.h"
#include "worker/staging.h"
#include "worker/weight_loader.h"

namespace mekong::benchmarks {

// One rank's parameters at their true shapes, with no checkpoint. Those that Qwen's checkpoints hold in FP8
// take `format`. With integers, the output head has six bits, as in a Q4_K_M file.
std::unique_ptr<worker::WeightLoader> RandomWeights(const wire::ModelShape& shape, const wire::Shard& shard,
                                                    kernels::WeightFormat format, kernels::Device& device,
                                                    worker::Arena& arena, worker::Staging& staging);

}  // namespace mekong::benchmarks
