#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "checkpoint/tokenizer/tokenizer_files.h"

namespace mekong::coordinator {

// Byte-pair encoding of one word at a time.
class BytePairs {
 public:
  // `files` must outlive it.
  explicit BytePairs(const checkpoint::TokenizerFiles& files);

  // Appends to `ids`.
  void Encode(std::string_view word, std::vector<int32_t>& ids) const;

 private:
  void Merge(std::string_view word, std::vector<int32_t>& ids) const;

  const checkpoint::TokenizerFiles& files_;
  absl::flat_hash_map<std::pair<int32_t, int32_t>, uint32_t> ranks_;  // indices into files_.merges
  // Most words are one token, but the merges do not reach every token from its bytes. A token is looked up
  // directly once they have been seen to.
  absl::flat_hash_map<std::string_view, int32_t> tokens_;
  mutable std::vector<std::atomic<bool>> reached_;
};

}  // namespace mekong::coordinator
