// The tokenizer and the chat template in a GGUF file.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "checkpoint/tokenizer/tokenizer_files.h"

namespace mekong::checkpoint {

absl::StatusOr<TokenizerFiles> ReadGgufTokenizer(const std::filesystem::path& path);

}  // namespace mekong::checkpoint
