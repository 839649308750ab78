// Everything that can be chosen about a server.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "coordinator/media/options.h"
#include "process/credentials.h"

namespace mekong::coordinator {

// What is unset is chosen to suit the model and the device.
struct ServerOptions {
  std::string model;  // a folder, a hub id or "demo"
  std::string revision = "main";
  std::string served_model_name;  // empty is `model`
  std::string rope_scaling;       // JSON, over the checkpoint's
  std::string quantize;           // one of checkpoint::kQuantizeModes, or empty
  std::optional<int> max_model_len;
  std::string mmproj;
  bool text_only = false;
  MediaOptions media;

  int tp = 1;
  std::optional<int> local_workers;      // unset is all
  std::filesystem::path worker_program;  // empty is the mekong-worker beside this program
  std::string device = "auto";
  std::optional<int> threads;  // for each worker, like the two sizes
  std::optional<double> cache_gib;
  std::optional<double> host_cache_gib;

  std::optional<int> speculate;
  bool prefix_cache = true;
  std::optional<int> max_num_seqs;
  std::optional<int> max_prefill_tokens;
  int max_queue = 4096;

  // Port 0 is any free one.
  std::string host = "127.0.0.1";
  int grpc_port = 50051;
  std::optional<int> http_port = 8000;  // unset serves no HTTP
  std::string api_key;                  // empty is none
  process::TlsFiles tls;

  // The worker port is open only if some workers are not local.
  std::string worker_host;  // empty is `host`
  int worker_port = 50052;
  std::string cluster_token;
  process::TlsFiles cluster_tls;

  // In seconds.
  double failure_timeout = 4;
  std::optional<double> step_timeout;
  double recovery_timeout = 600;
};

}  // namespace mekong::coordinator
