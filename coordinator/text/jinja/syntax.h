// A parsed template.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "coordinator/text/jinja/value.h"

namespace mekong::coordinator::jinja {

struct Expression {
  // The operands are in brackets.
  enum Kind {
    kLiteral,      // `value`
    kVariable,     // `name`
    kList,         // [items...]
    kDict,         // [key, value, ...]
    kIndex,        // [subject, key]
    kSlice,        // [subject, start, stop, step]
    kNot,          // [operand]
    kAnd,          // [left, right]
    kOr,           // [left, right]
    kConditional,  // [condition, then, otherwise]
    kOperator,     // `name` [left, right]
    kCall,         // `name` [arguments...]
    kMethod,       // `name` [subject, arguments...]
    kFilter,       // likewise
    kTest,         // likewise
    kNamed,        // an argument that is called `value`: [its value]
  };

  Kind kind = kLiteral;
  std::string name;
  Value value;
  std::vector<Expression> operands;
  int height = 0;
};

using Block = std::vector<Statement>;

struct Statement {
  enum Kind {
    kOutput,        // [value]
    kIf,            // [condition] `body` `otherwise`
    kFor,           // `names` [items, filter] `body` `otherwise`
    kSet,           // `names` [value]
    kSetAttribute,  // `names` = {namespace, attribute} [value]
    kSetBlock,      // `names` `body`
    kMacro,         // `names` = {macro, parameters...} [defaults...] `body`
    kGroup,         // `body`
    kBreak,
    kContinue,
  };

  Kind kind;
  int line;
  std::vector<std::string> names;
  std::vector<Expression> expressions;
  Block body, otherwise;
};

Block Parse(std::string_view source);

}  // namespace mekong::coordinator::jinja
