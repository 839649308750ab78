// Hub models, kept in the cache that huggingface_hub uses, so that neither downloads what the other has.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "checkpoint/locate.h"

namespace mekong::checkpoint {

// NAME or OWNER/NAME.
bool IsHubId(std::string_view text);

// The snapshot's folder, or the GGUF model in it that `tag` chooses. When the hub cannot be asked, it is the
// one last used for that revision.
absl::StatusOr<Location> FetchFromHub(std::string_view id, std::string_view tag,
                                      const LocateOptions& options);

}  // namespace mekong::checkpoint
