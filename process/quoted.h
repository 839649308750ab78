// Text from outside, made fit for a one-line message.
#pragma once

#include <string>
#include <string_view>

namespace mekong::process {

// Shortened, and with a question mark for each byte that is not printable ASCII.
std::string Printable(std::string_view text);

// Likewise, in quotation marks.
std::string Quoted(std::string_view text);

}  // namespace mekong::process
