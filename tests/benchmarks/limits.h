// The host's limits, and a table of timings against the floors that they set.
#pragma once

#include <cstdint>
#include <string>

#include "absl/flags/declare.h"
#include "absl/functional/function_ref.h"

ABSL_DECLARE_FLAG(int, threads);

namespace mekong::benchmarks {

// Held from Start on, to measure bandwidth: far more than any cache.
inline constexpr int64_t kProbeBytes = int64_t{1} << 30;

// The least that a job has to do.
struct Work {
  double bytes = 0;  // read from memory
  double flops = 0;  // of bf16 products
  int tokens = 0;
  int times = 1;        // that one run of the job does all this
  double int8_ops = 0;  // of products by integer weights
};

// In a second.
struct Limits {
  double bytes = 0;
  double flops = 0;
  double int8_ops = 0;
};

Limits MeasureLimits();
// Seconds: for the bytes or for the arithmetic, whichever is longer.
double Floor(const Work& work, const Limits& limits);
// The limit that counts most in that, such as "81.2 GB/s".
std::string Bound(const Work& work, const Limits& limits);

// Parses the flags, and applies --instructions.
void Start(int argc, char** argv);

// Whether --only lets a row with this name run.
bool Wanted(const std::string& name);

// Prints a row: the time that `job` takes to do `work`, and its floor. A shared host's limits drift, so the
// job is timed in several rounds with the limits measured before and after each. A round counts its shortest
// run and its higher limits, and the round with the median share is printed. `prepare` is not timed.
void Report(
    const std::string& name, Work work, absl::FunctionRef<void()> job,
    absl::FunctionRef<void()> prepare = [] {});

}  // namespace mekong::benchmarks
