#include "checkpoint/grammar_vocabulary.h"

namespace mekong::checkpoint {

xgrammar::TokenizerInfo MakeGrammarVocabulary(const TokenizerFiles& files) {
  std::vector<std::string> tokens = files.tokens;  // xgrammar never allows an empty one
  for (std::string& token : tokens) {
    if (token.find(kCallByte) != std::string::npos || token.find(kEndCallByte) != std::string::npos)
      token.clear();
  }
  for (const AddedToken& token : files.added) {
    if (files.IsControl(token)) tokens[token.id].clear();
  }
  if (const auto call = files.FindAdded("<tool_call>")) tokens[*call] = kCallByte;
  if (const auto end_call = files.FindAdded("</tool_call>")) tokens[*end_call] = kEndCallByte;
  return {tokens, xgrammar::VocabType::RAW, std::nullopt, files.EndTokens()};
}

}  // namespace mekong::checkpoint
