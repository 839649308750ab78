// The subcommands of `mekong`.
#pragma once

#include <functional>

#include "CLI/App.hpp"
#include "absl/status/status.h"
#include "coordinator/server_options.h"

namespace mekong::cli {

// Runs once the flags are parsed. main prints an error as one line and exits with 1.
using Command = std::function<absl::Status()>;

// Each declares its flags on the subcommand that it is given.
Command DefineServe(CLI::App& app);
Command DefineGenerate(CLI::App& app);
Command DefineChat(CLI::App& app);
Command DefinePlan(CLI::App& app);
Command DefineBench(CLI::App& app);

// --model, --tp and the other flags of a command that runs a model. Returns --model.
CLI::Option* AddModelFlags(CLI::App& app, coordinator::ServerOptions& options);

}  // namespace mekong::cli
