#include "cli/connection.h"

#include <utility>

#include "CLI/CLI.hpp"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "cli/command.h"
#include "process/credentials.h"
#include "process/file.h"

namespace mekong::cli {
namespace {

absl::StatusOr<std::string> ReadApiKey(const std::filesystem::path& file) {
  if (file.empty()) return process::SecretFromEnvironment(process::kApiKeyVariable);
  ABSL_ASSIGN_OR_RETURN(const std::string text, process::ReadFile(file));
  const std::string_view key = absl::StripAsciiWhitespace(absl::StripPrefix(text, "\uFEFF"));
  if (key.empty() || !std::ranges::all_of(key, absl::ascii_isprint)) {
    return absl::InvalidArgumentError(
        absl::StrCat(file.string(), " must hold the API key as one line of ASCII"));
  }
  return std::string(key);
}

}  // namespace

void AddConnectionFlags(CLI::App& app, ConnectionOptions& options) {
  options.client.address = absl::StrCat(options.server.host, ":", options.server.grpc_port);
  CLI::Option* server = app.add_option("--server", options.client.address, "A running server's gRPC port")
                            ->type_name("HOST:PORT")
                            ->capture_default_str();
  app.add_option("--api-key-file", options.api_key_file, "Its API key, if not in MEKONG_API_KEY");
  app.add_flag("--tls", options.client.tls, "It speaks TLS");
  app.add_option("--tls-ca", options.tls_ca, "It speaks TLS, with a certificate that this PEM file signs");
  CLI::Option* model = AddModelFlags(app, options.server)->excludes(server);
  // A running server would not heed them.
  for (CLI::Option* option : app.get_options()) {
    if (option != model && option->get_group() == model->get_group()) option->needs(model);
  }
}

absl::StatusOr<Connection> Connect(ConnectionOptions options) {
  Connection connection;
  ClientOptions& client = options.client;
  if (options.server.model.empty()) {
    ABSL_ASSIGN_OR_RETURN(client.api_key, ReadApiKey(options.api_key_file));
    ABSL_ASSIGN_OR_RETURN(const process::TlsPems tls, process::ReadTls({.authority = options.tls_ca}));
    client.tls_authority = tls.authority;
    client.tls |= !tls.authority.empty();
  } else {
    ABSL_ASSIGN_OR_RETURN(connection.own_server,
                          coordinator::Server::StartPrivate(std::move(options.server)));
    client = {.address = connection.own_server->grpc_address(), .api_key = connection.own_server->api_key()};
  }
  ABSL_ASSIGN_OR_RETURN(connection.client, Client::Connect(client));
  return connection;
}

}  // namespace mekong::cli
