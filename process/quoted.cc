#include "process/quoted.h"

#include <algorithm>

namespace mekong::process {

std::string Printable(std::string_view text) {
  constexpr size_t kLongest = 200;
  std::string shown(text.substr(0, kLongest));
  std::ranges::replace_if(shown, [](char c) { return c < ' ' || c > '~'; }, '?');
  return text.size() > kLongest ? shown + "..." : shown;
}

std::string Quoted(std::string_view text) { return '"' + Printable(text) + '"'; }

}  // namespace mekong::process
