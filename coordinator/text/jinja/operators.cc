#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/print.h"

namespace mekong::coordinator::jinja {
namespace {

Value FloatArithmetic(std::string_view name, double a, double b) {
  if (name == "+") return a + b;
  if (name == "-") return a - b;
  if (name == "*") return a * b;
  if (b == 0) throw Error("division by zero");
  if (name == "/") return a / b;
  return name == "//" ? std::floor(a / b) : a - b * std::floor(a / b);
}

Value IntegerArithmetic(std::string_view name, __int128 a, __int128 b) {
  __int128 result = 0;
  if (name == "//" || name == "%") {
    if (b == 0) throw Error("division by zero");
    const __int128 floor = a / b - (a % b != 0 && (a < 0) != (b < 0));
    result = name == "//" ? floor : a - floor * b;
  } else {
    result = name == "+" ? a + b : name == "-" ? a - b : a * b;
  }
  if (result != static_cast<int64_t>(result)) throw Error("an integer exceeds 64 bits");
  return static_cast<int64_t>(result);
}

Value Repeat(const SourcedText& text, int64_t count) {
  count = text.size() == 0 ? 0 : std::clamp<int64_t>(count, 0, kMaxValueSize + 1);
  CheckSize(count * text.size());
  SourcedText repeated;
  while (count-- > 0) repeated.Append(text);
  return repeated;
}

bool Contains(const Value& container, const Value& item) {
  if (const auto* text = container.If<SourcedText>())
    return text->bytes().find(item.Text().bytes()) != std::string::npos;
  if (const Dict* dict = container.If<Dict>()) return Find(*dict, item) != nullptr;
  return std::ranges::count(*container.Items(), item) > 0;
}

}  // namespace

Value ApplyOperator(std::string_view name, const Value& left, const Value& right) {
  if (name == "==") return left == right;
  if (name == "!=") return left != right;
  if (name == "<") return left < right;
  if (name == ">") return right < left;
  if (name == "<=") return left < right || left == right;
  if (name == ">=") return right < left || left == right;
  if (name == "in") return Contains(right, left);
  if (name == "~" || (name == "+" && left.If<SourcedText>() && right.If<SourcedText>())) {
    SourcedText text = ToText(left);
    Print(right, text);
    return text;
  }
  if (name == "+" && left.If<List>() && right.If<List>()) {
    List list = *left.If<List>();
    list.insert(list.end(), right.If<List>()->begin(), right.If<List>()->end());
    return list;
  }
  if (name == "*" && left.If<SourcedText>()) return Repeat(left.Text(), right.Integer());
  if (name != "/" && left.IsInteger() && right.IsInteger()) {
    return IntegerArithmetic(name, left.Integer(), right.Integer());
  }
  if (left.IsNumber() && right.IsNumber()) return FloatArithmetic(name, left.Number(), right.Number());
  throw Error(absl::StrCat("cannot apply ", name, " to ", left.TypeName(), " and ", right.TypeName()));
}

}  // namespace mekong::coordinator::jinja
