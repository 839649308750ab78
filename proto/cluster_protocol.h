// What both ends of cluster.proto agree on besides its messages.
#pragma once

#include <string_view>

#include "absl/time/time.h"

namespace mekong::wire {

inline constexpr int kDefaultWorkerPort = 50052;
inline constexpr char kTokenMetadata[] = "mekong-cluster-token-bin";
inline constexpr int kMaxMessageBytes = 1 << 30;

// Silence is counted in these periods rather than read off a clock, so that a process that was itself held up
// does not blame its peer.
inline constexpr absl::Duration kHeartbeatPeriod = absl::Milliseconds(250);

// The version, and a hash of the sources that decide what a worker computes.
extern const std::string_view kBuild;

}  // namespace mekong::wire
