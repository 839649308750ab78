// mekong: serves a model, and talks to a server.
#include <map>

#include "CLI/CLI.hpp"
#include "cli/command.h"
#include "process/program.h"

namespace mekong::cli {
namespace {

struct Subcommand {
  const char* name;
  const char* summary;
  Command (*define)(CLI::App&);
};

constexpr Subcommand kSubcommands[] = {
    {"serve", "Serve a model over gRPC and HTTP", DefineServe},
    {"generate", "Stream the reply to one message", DefineGenerate},
    {"chat", "Talk with a model in the terminal", DefineChat},
    {"plan", "Show how a model would be divided among GPUs, and what would fit", DefinePlan},
    {"bench", "Measure a server under load", DefineBench},
};

}  // namespace
}  // namespace mekong::cli

int main(int argc, char** argv) {
  CLI::App app("Inference for Gated DeltaNet hybrid models", "mekong");
  app.require_subcommand(1);
  std::map<const CLI::App*, mekong::cli::Command> commands;
  for (const auto& [name, summary, define] : mekong::cli::kSubcommands) {
    CLI::App* subcommand = app.add_subcommand(name, summary);
    commands[subcommand] = define(*subcommand);
  }
  mekong::process::Main(app, argc, argv, [&] { return commands.at(app.get_subcommands().front())(); });
}
