#include "process/credentials.h"

#include <openssl/crypto.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <sstream>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace mekong::process {
namespace {

namespace fs = std::filesystem;

std::string_view Trimmed(std::string_view text) {
  return absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF"));
}

absl::StatusOr<std::string> ReadTrimmed(const fs::path& path) {
  std::ifstream file(path);
  if (!file) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", path.string()));
  std::ostringstream text;
  text << file.rdbuf();
  return std::string(Trimmed(text.view()));
}

// Reads `path` into `pem` and parses its first object.
template <typename T>
absl::StatusOr<std::shared_ptr<T>> ReadPem(const fs::path& path, std::string_view what, std::string& pem,
                                           T* (*parse)(BIO*, T**, pem_password_cb*, void*),
                                           void (*free)(T*)) {
  if (path.empty()) return nullptr;
  ABSL_ASSIGN_OR_RETURN(pem, ReadTrimmed(path));
  const std::unique_ptr<BIO, decltype(&BIO_free)> source(BIO_new_mem_buf(pem.data(), pem.size()), BIO_free);
  std::string no_password;
  std::shared_ptr<T> object(parse(source.get(), nullptr, nullptr, no_password.data()), free);
  if (!object)
    return absl::InvalidArgumentError(absl::StrCat(path.string(), " holds no ", what, " in PEM form"));
  return object;
}

}  // namespace

absl::StatusOr<std::string> SecretFromEnvironment(const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr) return "";
  if (Trimmed(value).empty()) return absl::InvalidArgumentError(absl::StrCat(variable, " is set but empty"));
  return std::string(Trimmed(value));
}

std::string RandomSecret() {
  std::string bytes(24, '\0');
  CHECK_EQ(RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), bytes.size()), 1);
  return absl::BytesToHexString(bytes);
}

bool SameSecret(std::string_view a, std::string_view b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

absl::StatusOr<std::string> UserSecret() {
  const char* home = std::getenv("HOME");
  if (home == nullptr) return absl::FailedPreconditionError("HOME is not set");
  const fs::path path = fs::path(home) / ".local/state/mekong/cluster-token";
  if (access(path.c_str(), F_OK) != 0) {
    std::error_code reported_below;
    fs::create_directories(path.parent_path(), reported_below);
    // Linked into place when whole, so that processes that start together agree.
    std::string draft = path.string() + ".XXXXXX";
    const int file = mkstemp(draft.data());
    if (file < 0) return absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", path.string()));
    close(file);
    if (std::ofstream(draft) << RandomSecret() << std::flush)
      fs::create_hard_link(draft, path, reported_below);
    unlink(draft.c_str());
  }
  ABSL_ASSIGN_OR_RETURN(std::string secret, ReadTrimmed(path));
  if (secret.empty()) return absl::FailedPreconditionError(absl::StrCat(path.string(), " is empty"));
  return secret;
}

absl::StatusOr<TlsPems> ReadTls(const TlsFiles& files) {
  TlsPems pems;
  ABSL_ASSIGN_OR_RETURN(const auto certificate, ReadPem(files.certificate, "certificate", pems.certificate,
                                                        PEM_read_bio_X509, X509_free));
  ABSL_ASSIGN_OR_RETURN(const auto key, ReadPem(files.key, "unencrypted private key", pems.key,
                                                PEM_read_bio_PrivateKey, EVP_PKEY_free));
  ABSL_RETURN_IF_ERROR(
      ReadPem(files.authority, "certificate", pems.authority, PEM_read_bio_X509, X509_free).status());
  if (certificate && key && X509_check_private_key(certificate.get(), key.get()) != 1) {
    return absl::InvalidArgumentError(
        absl::StrCat(files.key.string(), " is not the key of ", files.certificate.string()));
  }
  return pems;
}

}  // namespace mekong::process
