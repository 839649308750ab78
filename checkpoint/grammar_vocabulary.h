// The vocabulary as xgrammar sees it, alike in the coordinator, which compiles grammars, and in the workers.
#pragma once

#include <xgrammar/tokenizer_info.h>

#include "checkpoint/tokenizer_files.h"

namespace mekong::checkpoint {

// In a grammar these bytes stand for the tokens <tool_call> and </tool_call>, which other tokens therefore
// cannot spell. No grammar matches any other control token.
inline constexpr char kCallByte = '\x01';
inline constexpr char kEndCallByte = '\x02';

xgrammar::TokenizerInfo MakeGrammarVocabulary(const TokenizerFiles& files);

}  // namespace mekong::checkpoint
