// Requests to a Hugging Face hub, set up by the variables that huggingface_hub reads.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace mekong::checkpoint {

struct HubSettings {
  std::filesystem::path cache;
  std::string endpoint;
  std::string token;
  bool offline;
  bool progress;
  int answer_seconds;  // the longest wait for metadata
  int stall_seconds;   // and for more of a file
};

absl::StatusOr<HubSettings> HubSettingsFromEnvironment();

struct RemoteFile {
  std::string etag;  // as the hub gave it, without quotes
  int64_t bytes;
};

// Paths are relative to the endpoint. Redirects are followed, and the token goes to the endpoint's host
// alone. Errors worth another try are kUnavailable.
absl::StatusOr<std::string> HubText(const HubSettings& hub, std::string_view path);
absl::StatusOr<RemoteFile> HubStat(const HubSettings& hub, std::string_view path);
// Gives `write` the file from `offset` on, or from 0 if the server cannot skip.
absl::Status HubRead(const HubSettings& hub, std::string_view path, int64_t offset,
                     absl::FunctionRef<absl::Status(int64_t offset, std::string_view bytes)> write);

std::string UrlEscape(std::string_view text);

}  // namespace mekong::checkpoint
