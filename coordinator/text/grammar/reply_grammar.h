#pragma once

#include <string>

#include "coordinator/text/constraint_compiler.h"

namespace mekong::coordinator::grammar {

// Whether it takes a grammar to meet the demands.
bool NeedsGrammar(const ReplyDemands& demands, const ReplyFormat& format);

// Of all that follows the reasoning, from the blank line to the end token. It throws as Refuse does.
std::string ReplyGrammar(const ReplyDemands& demands, const ReplyFormat& format);

}  // namespace mekong::coordinator::grammar
