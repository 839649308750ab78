// Limits of step.proto that the coordinator and the workers both rely on.
#pragma once

namespace mekong::wire {

inline constexpr int kMaxStepsInFlight = 2;
inline constexpr int kMaxSnapshotsPerStep = 64;

}  // namespace mekong::wire
