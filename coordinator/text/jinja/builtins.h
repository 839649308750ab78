// The operators, filters, tests, methods and functions that a template may use. An unknown one is an Error.
#pragma once

#include <string_view>

#include "coordinator/text/jinja/value.h"

namespace mekong::coordinator::jinja {

struct Arguments {
  // The argument at `index`, or else the one called `name`; `otherwise` if there is neither.
  Value Get(size_t index, std::string_view name, Value otherwise = {}) const;

  List positional;
  Dict named;
};

// Arithmetic, `~`, comparisons and `in`.
Value ApplyOperator(std::string_view name, const Value& left, const Value& right);
Value ApplyFilter(std::string_view name, const Value& value, const Arguments& arguments);
bool ApplyTest(std::string_view name, const Value& value, const Arguments& arguments);
Value CallMethod(std::string_view name, const Value& value, const Arguments& arguments);
Value CallFunction(std::string_view name, const Arguments& arguments);

}  // namespace mekong::coordinator::jinja
