// Everything that can be chosen about a server.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace mekong::coordinator {

struct ServerOptions {
  std::string model;              // a folder, a .gguf file, a hub id or "demo"
  std::string served_model_name;  // empty is `model`
  std::string rope_scaling;       // JSON that replaces the checkpoint's
  int max_model_len = 0;          // 0 is the model's own, or as much as the cache holds

  int tp = 1;
  std::optional<int> local_workers;  // unset is all
  std::filesystem::path worker_program;
  std::string device = "auto";
  int threads = 0;  // for each worker; 0 is its share of the cores
  std::optional<double> cache_gib;
  std::optional<double> host_cache_gib;

  std::optional<int> speculate;
  bool prefix_cache = true;
  int max_num_seqs = 0;  // 0 suits the device, here and below
  int max_prefill_tokens = 0;
  int max_queue = 1024;

  // Port 0 is any free one.
  std::string host = "127.0.0.1";
  int grpc_port = 50051;
  std::optional<int> http_port = 8000;
  std::string worker_host = "127.0.0.1";
  std::optional<int> worker_port;  // unset is 50052 when workers join from outside, and otherwise any

  // Empty is none. The files are PEM.
  std::string api_key;
  std::string cluster_token;
  std::filesystem::path tls_certificate;
  std::filesystem::path tls_key;
  std::filesystem::path worker_ca;  // workers must show a certificate that it signed

  double failure_timeout_seconds = 4;
  double step_timeout_seconds = 0;  // 0 follows the steps' own pace
  double recovery_timeout_seconds = 600;
  double drain_timeout_seconds = 25;
};

}  // namespace mekong::coordinator
