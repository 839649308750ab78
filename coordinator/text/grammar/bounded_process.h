#pragma once

#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace mekong::coordinator::grammar {

struct Bounds {
  int cpu_seconds;
  int64_t memory_bytes;  // beyond what this process has
};

// Runs `work` in a forked copy of this process, and waits for it. That copy has no other threads, so `work`
// must take no lock that they might hold. What it throws, a crash and a broken bound are INVALID_ARGUMENT.
absl::StatusOr<std::string> RunBounded(const Bounds& bounds, absl::FunctionRef<std::string()> work);

}  // namespace mekong::coordinator::grammar
