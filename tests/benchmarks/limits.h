// The host's limits, and a table of timings against the floors that they set.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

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
};

// Parses the flags, and applies --instructions.
void Start(int argc, char** argv);

// Whether --only lets a row with this name run.
bool Wanted(const std::string& name);

// The shortest of several runs of `job`, which together take about --seconds. `prepare` is not timed.
double BestSeconds(absl::FunctionRef<void()> job, absl::FunctionRef<void()> prepare = [] {});

// The limits are measured again beside each row, and the highest that were seen set the floors.
class Table {
 public:
  void Add(const std::string& name, double seconds, Work work, int64_t tokens);
  void Print() const;

 private:
  struct Row {
    std::string name;
    double seconds;
    Work work;
    int64_t tokens;
  };

  std::vector<Row> rows_;
  double bytes_per_second_ = 0;
  double flops_per_second_ = 0;
};

}  // namespace mekong::benchmarks
