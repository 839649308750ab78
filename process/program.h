// What `mekong` and `mekong-worker` do alike as programs.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "process/credentials.h"

namespace CLI {
class App;
}

namespace mekong::process {

// Parses the flags, sends LOG to stderr and calls `run`. Then ends the process, with an error printed as
// one line.
[[noreturn]] void Main(CLI::App& app, int argc, char** argv, absl::FunctionRef<absl::Status()> run);

// PREFIX-cert and PREFIX-key.
void AddTlsFlags(CLI::App& app, const std::string& prefix, const std::string& use, TlsFiles& files);

}  // namespace mekong::process
