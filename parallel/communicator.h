// Collectives among the workers. They only move bytes: sums are left to our kernels, which fix their order.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace mekong::parallel {

// How a rank finds its peers.
struct Rendezvous {
  int rank = 0;
  int ranks = 1;
  bool one_host = true;
  // An all-gather through the coordinator: blocks until each rank has called it, and returns their bytes.
  std::function<absl::StatusOr<std::vector<std::string>>(std::string)> exchange;
  // Polled by every wait, from the thread that waits. Once true, the communicator fails with ABORTED.
  std::function<bool()> abandoned;
};

// One thread uses it. Buffers are device memory, and calls take their place in the device's stream. After a
// failure every call returns at once, leaving its target undefined. Destroying it never waits for a peer.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // `buffer` is [ranks, bytes] and holds this rank's part; the others' parts arrive.
  virtual void AllGather(void* buffer, int64_t bytes) = 0;
  // Both are [ranks, bytes]: part r of `from` goes to rank r, and part r of `to` comes from it.
  virtual void AllToAll(const void* from, void* to, int64_t bytes) = 0;
  // Announces a long-lived buffer that collectives will use, so that the transport can prepare it.
  virtual void Register(void* /*buffer*/, int64_t /*bytes*/) {}
  // The first failure so far. Call it while waiting for the device, since a lost peer blocks the stream.
  virtual absl::Status Check() = 0;
};

absl::StatusOr<std::unique_ptr<Communicator>> ConnectUcc(Rendezvous rendezvous);
// `stream` is Device::NativeStream().
absl::StatusOr<std::unique_ptr<Communicator>> ConnectNccl(Rendezvous rendezvous, void* stream);

}  // namespace mekong::parallel
