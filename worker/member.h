// A worker's life in a cluster: it dials the coordinator and carries out its orders on a Runner.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "process/credentials.h"
#include "proto/cluster.pb.h"

namespace mekong::worker {

struct MemberOptions {
  std::string coordinator;  // HOST:PORT
  std::string token;
  process::TlsPems tls;

  // Each is left to the coordinator unless it is set.
  std::string model;
  std::optional<int> rank;
  std::optional<wire::Place> place;
  int threads = 0;
};

// Dials again whenever the connection ends, keeping the weights. Returns only with the reason for a refusal.
absl::Status RunMember(const MemberOptions& options);

}  // namespace mekong::worker
