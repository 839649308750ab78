#include "checkpoint/tokenizer/vocabulary_builder.h"

#include <array>

#include "absl/strings/str_split.h"
#include "process/quoted.h"

namespace mekong::checkpoint {
namespace {

constexpr int64_t kMaxTokens = 1 << 21;
constexpr size_t kMaxAddedTokenBytes = 256;

// The file spells a printable byte as its Latin-1 character, and the others in order from U+0100.
// Maps those characters back to bytes, and any other to -1.
constexpr auto kSpelledBytes = [] {
  std::array<int, 0x144> bytes;
  bytes.fill(-1);
  for (int byte = 0, next = 0x100; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[printable ? byte : next++] = byte;
  }
  return bytes;
}();

// A token that is not spelled so, as an added one may be, stands for itself.
std::string TokenBytes(std::string_view spelling) {
  std::string bytes;
  for (size_t i = 0; i < spelling.size(); ++i) {
    size_t code_point = static_cast<uint8_t>(spelling[i]);
    if (code_point >= 0x80 && i + 1 < spelling.size())
      code_point = (code_point & 0x3F) << 6 | (spelling[++i] & 0x3F);
    if (code_point >= kSpelledBytes.size() || kSpelledBytes[code_point] < 0) return std::string(spelling);
    bytes += static_cast<char>(kSpelledBytes[code_point]);
  }
  return bytes;
}

void SetToken(int64_t id, std::string bytes, TokenizerFiles& files) {
  if (id < 0 || id >= kMaxTokens) RefuseTokenizer("the token id ", id, " is outside 0 to ", kMaxTokens - 1);
  if (id >= std::ssize(files.tokens)) files.tokens.resize(id + 1);
  files.tokens[id] = std::move(bytes);
}

}  // namespace

VocabularyBuilder::VocabularyBuilder(size_t words, TokenizerFiles& files) : files_(files), ids_(words) {
  files.byte_tokens.fill(-1);
}

void VocabularyBuilder::AddWord(int64_t id, std::string_view spelling) {
  SetToken(id, TokenBytes(spelling), files_);
  if (files_.tokens[id].size() == 1) files_.byte_tokens[static_cast<uint8_t>(files_.tokens[id][0])] = id;
  ids_[spelling] = id;
}

void VocabularyBuilder::AddMerge(std::string_view left, std::string_view right) {
  files_.merges.push_back({IdOf(left), IdOf(right), IdOf(absl::StrCat(left, right))});
}

void VocabularyBuilder::AddMerge(std::string_view both) {
  const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(both, ' ');
  AddMerge(parts.first, parts.second);
}

int32_t VocabularyBuilder::IdOf(std::string_view spelling) const {
  const auto found = ids_.find(spelling);
  if (found == ids_.end())
    RefuseTokenizer("a merge needs the token ", process::Quoted(spelling), ", which vocab lacks");
  return found->second;
}

void AddToken(int64_t id, std::string_view content, bool special, bool normalized, TokenizerFiles& files) {
  if (content.empty() || content.size() > kMaxAddedTokenBytes) {
    RefuseTokenizer("the added token ", id, " must have 1 to ", kMaxAddedTokenBytes, " bytes");
  }
  SetToken(id, std::string(content), files);
  files.added.push_back({static_cast<int32_t>(id), special, normalized});
}

}  // namespace mekong::checkpoint
