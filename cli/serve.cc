#include "CLI/CLI.hpp"
#include "cli/command.h"

namespace mekong::cli {

CLI::Option* AddModelFlags(CLI::App& app, coordinator::ServerOptions& options) {
  return app.add_option("--model", options.model);
}

Command DefineServe(CLI::App&) {
  return [] { return absl::UnimplementedError("serve"); };
}

}  // namespace mekong::cli
