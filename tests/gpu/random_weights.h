#pragma once

#include <memory>

#include "worker/arena.h"
#include "worker/staging.h"
#include "worker/weight_loader.h"

namespace mekong::benchmarks {

// One rank's parameters at their true shapes, with no checkpoint. FP8 is used where Qwen's checkpoints use
// it.
std::unique_ptr<worker::WeightLoader> RandomWeights(const wire::ModelShape& shape, const wire::Shard& shard,
                                                    bool fp8, kernels::Device& device, worker::Arena& arena,
                                                    worker::Staging& staging);

}  // namespace mekong::benchmarks
