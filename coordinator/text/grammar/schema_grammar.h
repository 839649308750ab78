// Expressions whose every text is valid under a JSON schema. They leave out some valid texts: properties come
// in the schema's order, and the JSON is on one line, with a space after each comma and colon.
//
// xgrammar's own converter is not used, because it passes over what it cannot enforce.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "coordinator/text/grammar/ebnf.h"

namespace mekong::coordinator::grammar {

std::string JsonGrammar(const nlohmann::ordered_json& schema, Rules& rules);
// An object's properties as the <parameter=KEY> lines of an XML call.
std::string ParametersGrammar(const nlohmann::ordered_json& schema, Rules& rules);

}  // namespace mekong::coordinator::grammar
