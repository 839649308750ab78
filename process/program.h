// What `mekong` and `mekong-worker` do alike as programs.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace CLI {
class App;
}

namespace mekong::process {

// Parses the flags, sends LOG to stderr and calls `run`. Returns the exit status, with an error printed as
// one line.
int Main(CLI::App& app, int argc, char** argv, absl::FunctionRef<absl::Status()> run);

}  // namespace mekong::process
