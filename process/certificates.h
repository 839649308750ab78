#pragma once

#include <curl/curl.h>
#include <unistd.h>

#include <cstdlib>

namespace mekong::process {

// libcurl's own default lies in the environment that built it, which an installed copy lacks.
inline void TrustSystemCertificates(CURL* curl) {
  const char* chosen = std::getenv("SSL_CERT_FILE");
  const char* file = chosen != nullptr && *chosen != '\0' ? chosen : "/etc/ssl/certs/ca-certificates.crt";
  if (access(file, F_OK) == 0) curl_easy_setopt(curl, CURLOPT_CAINFO, file);
}

}  // namespace mekong::process
