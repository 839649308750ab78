// Brings one rank's parameters from a checkpoint to its device, and owns their memory.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/container.h"
#include "checkpoint/parameter.h"
#include "kernels/device.h"
#include "proto/model.pb.h"

namespace mekong::worker {

// Layers ask for their parameters and get addresses at once; Load then fills them all. After a failure the
// addresses are null, and Load returns it.
class WeightLoader {
 public:
  virtual ~WeightLoader() = default;

  virtual kernels::Weight Matrix(checkpoint::Parameter parameter, int layer = 0) = 0;
  // The parameters' rows one after another, in as few weights as their formats allow.
  virtual std::vector<kernels::Weight> Stacked(std::initializer_list<checkpoint::Parameter> parameters,
                                               int layer) = 0;
  // In fp32. A zero-centred norm's weight has its 1 added.
  virtual const float* Vector(checkpoint::Parameter parameter, int layer = 0) = 0;
  virtual const float* Bias(checkpoint::Parameter parameter, int layer = 0) = 0;

  virtual absl::Status Load() = 0;
};

// Checks every tensor's header, and that this rank's weights fit in `memory_budget` bytes. `quantize` is
// as --quantize.
absl::StatusOr<std::unique_ptr<WeightLoader>> OpenWeights(const checkpoint::Location& location,
                                                          const wire::ModelShape& shape,
                                                          const wire::Shard& shard, kernels::Device& device,
                                                          int64_t memory_budget,
                                                          std::string_view quantize = {});

}  // namespace mekong::worker
