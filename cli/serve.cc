// mekong serve
#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <iostream>
#include <memory>

#include "CLI/CLI.hpp"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "checkpoint/quantize.h"
#include "cli/command.h"
#include "coordinator/server.h"
#include "process/program.h"

namespace mekong::cli {
namespace {

using coordinator::Server;
using coordinator::ServerOptions;

constexpr double kLongestTimeout = 86400;

// As CLI::Range, which lets "nan" through.
CLI::Validator Between(double low, double high) {
  const auto is_number = [](const std::string& text) {
    return absl::StrContainsIgnoreCase(text, "nan") ? absl::StrCat(text, " is not a number") : "";
  };
  return CLI::Range(low, high) & CLI::Validator(is_number, "");
}

// The first SIGINT or SIGTERM to a ready server is passed to Await. Any other ends the process at once, and
// with it the local workers.
class StopSignal {
 public:
  static void Install() {
    sem_init(&arrived, 0, 0);
    for (const int number : {SIGINT, SIGTERM}) std::signal(number, Handle);
  }
  static void Expect() { expected = true; }
  static int Await() {
    while (sem_wait(&arrived) != 0) continue;
    return received;
  }

 private:
  static void Handle(int number) {
    // Launchers often deliver SIGTERM twice, which must not cut a drain short.
    if (number == SIGTERM && received != 0) return;
    if (!expected.exchange(false)) _exit(128 + number);
    received = number;
    sem_post(&arrived);
  }

  static inline sem_t arrived;
  static inline std::atomic<bool> expected;
  static inline std::atomic<int> received;
};

void Announce(const Server& server, std::string_view state) {
  std::cout << absl::StrCat("mekong ", state, " grpc=", server.grpc_address(),
                            " http=", server.http_address(), " workers=", server.worker_address(), "\n")
            << std::flush;
}

absl::Status Serve(ServerOptions options, absl::Duration drain_timeout) {
  StopSignal::Install();
  std::signal(SIGPIPE, SIG_IGN);  // whoever read the log may leave
  ABSL_ASSIGN_OR_RETURN(options.api_key, process::SecretFromEnvironment(process::kApiKeyVariable));
  ABSL_ASSIGN_OR_RETURN(options.cluster_token,
                        process::SecretFromEnvironment(process::kClusterTokenVariable));
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(options));
  Announce(*server, "listening");
  ABSL_RETURN_IF_ERROR(server->AwaitReady());
  StopSignal::Expect();
  Announce(*server, "ready");

  const bool drain = StopSignal::Await() == SIGTERM;
  LOG_IF(INFO, drain) << "draining for at most " << drain_timeout;
  server->Drain(drain ? drain_timeout : absl::ZeroDuration());
  return absl::OkStatus();
}

void AddClientFlags(CLI::App& app, ServerOptions& options) {
  const CLI::Range port(0, 65535);
  app.option_defaults()->group("Clients");
  app.add_option("--host", options.host, "The address to listen on")->capture_default_str();
  app.add_option("--grpc-port", options.grpc_port, "0 is any free port")->check(port)->capture_default_str();
  app.add_option("--http-port", options.http_port, "0 is any free port")->check(port)->default_str("8000");
  app.add_option("--served-model-name", options.served_model_name,
                 "The model's name in the API and in metrics");
  app.add_option("--max-queue", options.max_queue, "Open requests beyond which new ones are refused")
      ->check(CLI::Range(1, 1 << 20))
      ->capture_default_str();
  app.add_option("--allowed-media-domains", options.media.allowed_hosts,
                 "Hosts from which clients may have images and videos fetched")
      ->type_name("HOST[:PORT]")
      ->delimiter(',');
  app.add_option("--allowed-local-media-path", options.media.allowed_folder,
                 "A folder whose files clients may name in file: URLs")
      ->check(CLI::ExistingDirectory);
  process::AddTlsFlags(app, "--tls", "for both client ports, which then speak only TLS", options.tls);
}

void AddClusterFlags(CLI::App& app, ServerOptions& options) {
  app.option_defaults()->group("Cluster");
  app.add_option("--local-workers", options.local_workers,
                 "Workers to start here; the rest must join. Default: all")
      ->check(CLI::Range(0, 1024));
  app.add_option("--worker-host", options.worker_host, "The address at which they join. Default: --host");
  app.add_option("--worker-port", options.worker_port, "0 is any free port")
      ->check(CLI::Range(0, 65535))
      ->capture_default_str();
  process::AddTlsFlags(app, "--cluster-tls", "for the worker port", options.cluster_tls);
  app.add_option("--cluster-tls-ca", options.cluster_tls.authority,
                 "Admit only workers with a certificate that this signed")
      ->type_name("FILE")
      ->needs("--cluster-tls-cert");
  app.add_option("--failure-timeout", options.failure_timeout,
                 "Seconds of silence after which a worker is lost")
      ->check(Between(1, kLongestTimeout))
      ->capture_default_str();
  app.add_option("--step-timeout", options.step_timeout,
                 "Seconds after which a step is stuck. Default: by device")
      ->check(Between(1, kLongestTimeout));
  app.add_option("--recovery-timeout", options.recovery_timeout,
                 "Seconds that open requests wait for a replacement")
      ->check(Between(0, kLongestTimeout))
      ->capture_default_str();
}

}  // namespace

CLI::Option* AddModelFlags(CLI::App& app, ServerOptions& options) {
  const std::string outer_group = app.option_defaults()->get_group();
  const CLI::Validator gib = Between(0, 65536);
  app.option_defaults()->group("Model");
  CLI::Option* model =
      app.add_option("--model", options.model, "A folder, a GGUF file, a hub id[:TYPE], or demo");
  app.add_option("--revision", options.revision, "Of a hub model: a branch, a tag or a commit")
      ->capture_default_str();
  app.add_option("--tp", options.tp, "Workers that share the model")
      ->check(CLI::Range(1, 1024))
      ->capture_default_str();
  app.add_option("--device", options.device, "auto is cuda where the workers see a GPU")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}))
      ->capture_default_str();
  app.add_option("--threads", options.threads, "CPU threads of each worker. Default: its share of the cores")
      ->check(CLI::Range(1, 1024));
  app.add_option("--max-model-len", options.max_model_len,
                 "Tokens of a prompt and its reply. Default: the model's")
      ->check(CLI::Range(2, 1 << 24));
  app.add_option("--rope-scaling", options.rope_scaling, R"(Such as {"rope_type": "yarn", "factor": 4})")
      ->type_name("JSON");
  app.add_option("--quantize", options.quantize, "Narrow the weights that are stored in 16 or 32 bits")
      ->check(CLI::IsMember(checkpoint::kQuantizeModes));
  app.add_option("--mmproj", options.mmproj, "A GGUF model's vision tower. Default: the one beside it");
  app.add_flag("--text-only", options.text_only, "Leave the vision tower out, and refuse images and videos");
  app.add_option("--max-image-tokens", options.media.max_image_tokens,
                 "Shrink larger images and video frames. Default: the checkpoint's")
      ->check(CLI::Range(1, 1 << 14));
  app.add_option("--speculate", options.speculate, "Drafts in each step. Default: as many as pay")
      ->check(CLI::Range(0, 5));
  app.add_option("--cache-gib", options.cache_gib,
                 "Each worker's KV and state memory. Default: from what is free")
      ->check(gib);
  app.add_option("--host-cache-gib", options.host_cache_gib, "Each worker's host memory for cached prefixes")
      ->check(gib);
  app.add_flag_callback(
      "--no-prefix-cache", [&options] { options.prefix_cache = false; }, "Read every prompt afresh");
  app.add_option("--max-num-seqs", options.max_num_seqs, "Replies computed at once. Default: by device")
      ->check(CLI::Range(1, 4096));
  app.add_option("--max-prefill-tokens", options.max_prefill_tokens,
                 "Prompt tokens in a step. Default: by device")
      ->check(CLI::Range(64, 1 << 16));
  app.add_option("--worker-program", options.worker_program,
                 "Runs in place of mekong-worker, such as a profiler's wrapper")
      ->type_name("FILE");
  app.option_defaults()->group(outer_group);
  return model;
}

Command DefineServe(CLI::App& app) {
  auto options = std::make_shared<ServerOptions>();
  auto drain_timeout = std::make_shared<double>(60);
  AddModelFlags(app, *options)->required();
  AddClientFlags(app, *options);
  app.add_option("--drain-timeout", *drain_timeout, "Seconds that open requests get after SIGTERM")
      ->check(Between(0, kLongestTimeout))
      ->capture_default_str();
  AddClusterFlags(app, *options);
  app.footer(
      "Clients must send MEKONG_API_KEY, and workers that join MEKONG_CLUSTER_TOKEN, if these are set.");
  return [=] { return Serve(*options, absl::Seconds(*drain_timeout)); };
}

}  // namespace mekong::cli
