#include "checkpoint/grammar_codec.h"

#include <zstd.h>

namespace mekong::checkpoint {

xgrammar::TokenizerInfo MakeGrammarVocabulary(const TokenizerFiles& files) {
  std::vector<std::string> tokens = files.tokens;  // xgrammar never allows an empty one
  for (std::string& token : tokens) {
    if (token.find_first_of(kTokenBytes) != std::string::npos) token.clear();
  }
  for (const AddedToken& token : files.added) {
    if (files.IsControl(token)) tokens[token.id].clear();
  }
  if (const auto call = files.FindAdded("<tool_call>")) tokens[*call] = kCallByte;
  if (const auto end_call = files.FindAdded("</tool_call>")) tokens[*end_call] = kEndCallByte;
  for (const int32_t end : files.EndTokens()) tokens[end] = kEndByte;
  return {tokens, xgrammar::VocabType::RAW, std::nullopt, /*stop_token_ids=*/std::vector<int32_t>()};
}

std::string PackGrammar(const xgrammar::CompiledGrammar& grammar) {
  const std::string json = grammar.SerializeJSON();
  std::string packed(ZSTD_compressBound(json.size()), '\0');
  const size_t size = ZSTD_compress(packed.data(), packed.size(), json.data(), json.size(), ZSTD_CLEVEL_DEFAULT);
  if (ZSTD_isError(size)) throw std::bad_alloc();
  packed.resize(size);
  return packed;
}

absl::StatusOr<xgrammar::CompiledGrammar> UnpackGrammar(std::string_view packed, const xgrammar::TokenizerInfo& vocabulary) {
  const uint64_t size = ZSTD_getFrameContentSize(packed.data(), packed.size());
  std::string json(size < ZSTD_CONTENTSIZE_ERROR ? size : 0, '\0');
  if (ZSTD_decompress(json.data(), json.size(), packed.data(), packed.size()) == size) {
    auto grammar = xgrammar::CompiledGrammar::DeserializeJSON(json, vocabulary);
    if (grammar.index() == 0) return std::get<0>(std::move(grammar));
  }
  return absl::InternalError("the grammar is damaged, or was compiled for another vocabulary");
}

}  // namespace mekong::checkpoint
