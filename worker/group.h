// This rank's place among the workers, and its collectives.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "parallel/communicator.h"
#include "worker/staging.h"

namespace mekong::worker {

// Without a communicator the collectives do nothing: a lone rank needs none, nor does sizing the scratch.
struct Group {
  int rank = 0;
  int ranks = 1;
  std::unique_ptr<parallel::Communicator> communicator;

  // `parts` is [ranks, count], with this rank's filled in.
  template <class T>
  void AllGather(T* parts, int64_t count) const {
    if (communicator) communicator->AllGather(parts, count * sizeof(T));
  }

  template <class T>
  void AllToAll(const T* from, T* to, int64_t count) const {
    if (communicator) communicator->AllToAll(from, to, count * sizeof(T));
  }

  // As Fence::Reached, and an error too once a collective has failed.
  absl::StatusOr<bool> Reached(kernels::Fence& fence) const;
  absl::Status Await(kernels::Fence& fence) const;

  // Sends known values through both collectives, overwriting `buffer` on the device.
  absl::Status Prove(kernels::Device& device, Staging& staging, std::span<int32_t> buffer) const;
};

}  // namespace mekong::worker
