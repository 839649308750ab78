#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace mekong::coordinator::jinja {

struct Token {
  enum Kind {
    kText,
    kOpenOutput,     // {{
    kOpenStatement,  // {%
    kClose,          // }} or %}
    kName,
    kString,  // with its escapes resolved
    kNumber,
    kSymbol,
    kEnd,
  };

  Kind kind;
  std::string text;
  int line;
};

// Ends with kEnd. Whitespace is treated as transformers has it: trim_blocks and lstrip_blocks are on.
std::vector<Token> Lex(std::string_view source);

[[noreturn]] void SyntaxError(int line, std::string_view message);

}  // namespace mekong::coordinator::jinja
