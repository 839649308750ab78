#pragma once

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace mekong::coordinator {

// With brackets around an IPv6 address.
inline std::string JoinHostPort(std::string_view host, int port) {
  const bool bare_ipv6 = host.find(':') != std::string_view::npos && !host.starts_with('[');
  return bare_ipv6 ? absl::StrCat("[", host, "]:", port) : absl::StrCat(host, ":", port);
}

}  // namespace mekong::coordinator
