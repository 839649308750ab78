// What differs between a CPU worker and a GPU worker: the device, its transport and its share of memory.
#pragma once

#include <cstdint>
#include <memory>

#include "kernels/device.h"
#include "worker/runner.h"

namespace mekong::worker {

absl::StatusOr<std::unique_ptr<kernels::Device>> OpenDevice(const RunnerOptions& options);

// The bytes that this rank's weights may take.
int64_t WeightBudget(const RunnerOptions& options, const kernels::Device& device);

// Once everything else is allocated.
absl::StatusOr<wire::PoolSize> SizePool(const RunnerOptions& options, const kernels::Device& device);

absl::StatusOr<std::unique_ptr<parallel::Communicator>> ConnectRanks(const RunnerOptions& options,
                                                                     kernels::Device& device,
                                                                     const parallel::Rendezvous& rendezvous);

}  // namespace mekong::worker
