// A worker's connection to its coordinator.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "process/credentials.h"
#include "proto/cluster.pb.h"

namespace mekong::worker {

// The status with which a worker leaves when it should be started again.
inline constexpr int kExitToRestart = 75;

// One call of Cluster.Join. Its own threads keep up the heartbeats whatever the caller is busy with, end the
// call when the coordinator falls silent, and end the process when the coordinator finds it stuck.
class Link {
 public:
  // Returns at once; a failure to connect shows as the end of the call.
  static std::unique_ptr<Link> Dial(const std::string& address, const std::string& token,
                                    const process::TlsPems& tls);
  virtual ~Link() = default;

  // Does not block.
  virtual void Send(wire::WorkerMessage message) = 0;
  // The next order, or with `wait` false possibly none. An error is how the call ended.
  virtual absl::StatusOr<std::optional<wire::CoordinatorMessage>> Receive(bool wait) = 0;

  // An all-gather among the ranks of `epoch`.
  virtual absl::StatusOr<std::vector<std::string>> Exchange(int epoch, std::string contribution) = 0;
  // True from the moment an abort arrives or the call ends, ahead of the orders still queued.
  virtual bool Abandoned(int epoch) const = 0;

  // For the heartbeats to carry.
  virtual void SetWorkDone(const wire::WorkDone& work) = 0;
};

}  // namespace mekong::worker
