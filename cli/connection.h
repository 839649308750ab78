// The server that a subcommand talks to: the one at --server, or its own for --model.
#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "cli/client.h"
#include "coordinator/server.h"
#include "coordinator/server_options.h"

namespace CLI {
class App;
}

namespace mekong::cli {

struct ConnectionOptions {
  ClientOptions client;
  std::filesystem::path api_key_file;  // else MEKONG_API_KEY
  std::filesystem::path tls_ca;
  coordinator::ServerOptions server;
};

// --server with its credentials, and the flags of a model.
void AddConnectionFlags(CLI::App& app, ConnectionOptions& options);

struct Connection {
  std::unique_ptr<coordinator::Server> own_server;  // or null
  std::unique_ptr<Client> client;
};

absl::StatusOr<Connection> Connect(ConnectionOptions options);

}  // namespace mekong::cli
