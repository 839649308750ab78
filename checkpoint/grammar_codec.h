// What the coordinator, which compiles grammars, and the workers, which follow them, must agree on.
#pragma once

#include <xgrammar/compiler.h>

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "checkpoint/tokenizer_files.h"

namespace mekong::checkpoint {

// In a grammar these bytes stand for <tool_call>, </tool_call> and the tokens that end a reply, which other
// tokens therefore cannot spell. No grammar matches any other control token.
inline constexpr std::string_view kTokenBytes = "\x01\x02\x03";
inline constexpr std::string_view kCallByte = "\x01", kEndCallByte = "\x02", kEndByte = "\x03";

xgrammar::TokenizerInfo MakeGrammarVocabulary(const TokenizerFiles& files);

// The grammar with its precomputed masks, as compressed JSON.
std::string PackGrammar(const xgrammar::CompiledGrammar& grammar);
absl::StatusOr<xgrammar::CompiledGrammar> UnpackGrammar(std::string_view packed, const xgrammar::TokenizerInfo& vocabulary);

}  // namespace mekong::checkpoint
