// Secrets and certificates. Secrets come from the environment, never from arguments, which any user can read.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace mekong::process {

inline constexpr char kApiKeyVariable[] = "MEKONG_API_KEY";
inline constexpr char kClusterTokenVariable[] = "MEKONG_CLUSTER_TOKEN";

// Without the line end that a secret saved in a file brings along. Empty if the variable is not set.
absl::StatusOr<std::string> SecretFromEnvironment(const char* variable);

std::string RandomSecret();

// Takes a time that does not depend on where they differ.
bool SameSecret(std::string_view a, std::string_view b);

// A secret that only this user can read, made on first use. It guards a loopback port with nothing to set up.
absl::StatusOr<std::string> UserSecret();

// PEM files. An empty path is none.
struct TlsFiles {
  std::filesystem::path certificate;
  std::filesystem::path key;
  std::filesystem::path authority;  // signs the other side's certificate
};

struct TlsPems {
  std::string certificate;
  std::string key;
  std::string authority;
};

// Checks that the files hold what they should, and that the key is the certificate's.
absl::StatusOr<TlsPems> ReadTls(const TlsFiles& files);

}  // namespace mekong::process
