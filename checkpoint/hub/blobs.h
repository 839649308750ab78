// Downloads files into a model's blobs/ folder of the Hugging Face cache.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "checkpoint/hub/client.h"

namespace mekong::checkpoint {

struct Blob {
  std::string name;  // in the repository
  std::string url_path;
  RemoteFile remote;
  std::filesystem::path path;
  std::filesystem::path lock;
};

// Several at a time, with progress shown under `title`. A blob appears only when it is whole; until then its
// bytes lie in PATH.incomplete, and the next call goes on from there. Other processes may want the same
// blobs.
absl::Status DownloadBlobs(const HubSettings& hub, const std::string& title, const std::vector<Blob>& blobs);

}  // namespace mekong::checkpoint
