#pragma once

#include "absl/status/statusor.h"
#include "cli/client.h"

namespace mekong::cli {

// Streams a reply's text to standard output, and its reasoning and `stats` to standard error. Returns it as
// the assistant's message. Ctrl-C cancels it.
absl::StatusOr<v1::Message> PrintReply(Client& client, const v1::GenerateRequest& request, bool stats);

}  // namespace mekong::cli
