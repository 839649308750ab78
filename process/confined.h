// Runs another program on bytes that cannot be trusted.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace mekong::process {

// Long work calls this now and then, and stops at an error.
using Interrupt = absl::FunctionRef<absl::Status()>;

struct Bounds {
  int cpu_seconds;
  int64_t memory_bytes;
};

// Finds command[0] on PATH, and gives it `input` as a seekable standard input. It inherits no secret and no
// other open file. Where the kernel has Landlock, it can also change no file, inspect no process and open no
// TCP connection.
//
// `take` gets its output piece by piece. An error from `take` or `interrupt` kills it, and is returned.
// Otherwise NOT_FOUND if there is no such program, and ABORTED, with its last words, if it fails.
absl::Status RunConfined(std::vector<std::string> command, std::string_view input, const Bounds& bounds,
                         Interrupt interrupt, absl::FunctionRef<absl::Status(std::string_view)> take);

}  // namespace mekong::process
