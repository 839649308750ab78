// Puts a load on a server, and times what comes back.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/client.h"

namespace mekong::cli {

enum class Load { kRandom, kSharedPrefix, kMultiTurn, kChat };

struct LoadOptions {
  Load load = Load::kRandom;
  int requests = 32;               // conversations, in a multi-turn load
  std::optional<int> concurrency;  // unset is 1, or with a rate no limit
  std::optional<double> rate;      // Poisson arrivals a second
  int input_tokens = 256;          // new in each request
  int output_tokens = 128;         // exactly, but in a chat load at most
  int prefix_tokens = 1024;        // that all requests of a shared-prefix or multi-turn load begin with
  int turns = 4;
  std::vector<std::string> prompts;  // of a chat load, used in turn
  std::optional<float> temperature;  // unset is the checkpoint's
  int warmup = 1;                    // requests that come first and do not count
  uint64_t seed = 0;
};

// Times are seconds from the start of the run.
struct RequestTrace {
  absl::Status status;
  double sent = 0;
  std::vector<double> arrivals;  // of each message with tokens
  int later_tokens = 0;          // those that came after the first such message
  v1::Usage usage;
};

struct LoadTrace {
  std::vector<RequestTrace> requests;
  double seconds = 0;
};

// The same options give the same requests, but no run finds an earlier one's prompts in the cache.
absl::StatusOr<LoadTrace> RunLoad(Client& client, const LoadOptions& options);

}  // namespace mekong::cli
