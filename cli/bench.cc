// mekong bench: measures a server under load.
#include <algorithm>
#include <iostream>
#include <map>
#include <memory>

#include "CLI/CLI.hpp"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "cli/bench_load.h"
#include "cli/bench_report.h"
#include "cli/command.h"
#include "cli/connection.h"

namespace mekong::cli {
namespace {

const std::map<std::string, Load> kLoads = {
    {"random", Load::kRandom}, {"shared-prefix", Load::kSharedPrefix}, {"multi-turn", Load::kMultiTurn}};

struct BenchOptions {
  ConnectionOptions connection;
  LoadOptions load;
  std::string load_name = "random";
  bool json = false;
};

absl::Status Bench(BenchOptions& options) {
  if (options.load.rate && !(*options.load.rate > 0))
    return absl::InvalidArgumentError("--rate must be above 0");
  options.load.load = options.load.prompts.empty() ? kLoads.at(options.load_name) : Load::kChat;
  ABSL_ASSIGN_OR_RETURN(const Connection connection, Connect(options.connection));
  ABSL_ASSIGN_OR_RETURN(const LoadTrace trace, RunLoad(*connection.client, options.load));
  std::cout << (options.json ? ReportAsJson(trace) : ReportAsTable(trace)) << '\n';
  const auto failed = std::ranges::find(trace.requests, false,
                                        [](const RequestTrace& request) { return request.status.ok(); });
  if (failed == trace.requests.end()) return absl::OkStatus();
  return {failed->status.code(), absl::StrCat("the first request that failed: ", failed->status.message())};
}

}  // namespace

Command DefineBench(CLI::App& app) {
  const auto options = std::make_shared<BenchOptions>();
  LoadOptions& load = options->load;
  AddConnectionFlags(app, options->connection);

  const auto add = [&](const char* name, auto& value, const char* help) {
    return app.add_option(name, value, help)->group("Load")->capture_default_str();
  };
  const CLI::Range count(1, 10'000'000);
  CLI::Option* kind =
      add("--load", options->load_name, "Prompts of random tokens")->check(CLI::IsMember(kLoads));
  app.add_option("--prompt", load.prompts,
                 "A user's message to send instead, for true draft acceptance; may be repeated")
      ->group("Load")
      ->excludes(kind);
  add("--requests", load.requests, "How many; in a multi-turn load, conversations")->check(count);
  add("--concurrency", load.concurrency, "Open at once [1, or with --rate no limit]")->check(count);
  add("--rate", load.rate, "Poisson arrivals a second");
  add("--input-tokens", load.input_tokens, "New prompt tokens in each request")->check(count);
  add("--output-tokens", load.output_tokens, "Tokens in each reply; with --prompt, at most")->check(count);
  add("--prefix-tokens", load.prefix_tokens, "Shared by all in a shared-prefix or multi-turn load")
      ->check(CLI::Range(0, 10'000'000));
  add("--turns", load.turns, "In each conversation of a multi-turn load")->check(count);
  add("--temperature", load.temperature, "[the checkpoint's]");
  add("--warmup", load.warmup, "Short requests that come first and do not count")
      ->check(CLI::Range(0, 10'000));
  add("--seed", load.seed, "Of prompts, arrivals and sampling");
  app.add_flag("--json", options->json, "Print JSON instead of a table");
  return [options] { return Bench(*options); };
}

}  // namespace mekong::cli
