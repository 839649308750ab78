#include "coordinator/text/jinja/template.h"

#include <deque>
#include <span>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/print.h"

namespace mekong::coordinator::jinja {
namespace {

constexpr int kMaxDepth = 400;  // of statements and expressions, through macro calls
constexpr int kBytesPerStep = 64;

// The variables of the template, of a macro's call or of one turn of a loop.
class Scope {
 public:
  explicit Scope(const Scope* outer) : outer_(outer) {}

  Value Get(std::string_view name) const {
    for (const auto& [known, value] : variables_) {
      if (known == name) return value;
    }
    return outer_ ? outer_->Get(name) : Value();
  }

  void Set(std::string_view name, Value value) {
    std::erase_if(variables_, [&](const auto& variable) { return variable.first == name; });
    variables_.emplace_back(name, std::move(value));
  }

  // Several names share the value's items out.
  void Unpack(const std::vector<std::string>& names, const Value& value) {
    if (names.size() == 1) return Set(names[0], value);
    const auto items = value.Items();
    if (items->size() != names.size())
      throw Error(absl::StrCat("expected ", names.size(), " values to unpack"));
    for (size_t i = 0; i < names.size(); ++i) Set(names[i], (*items)[i]);
  }

 private:
  const Scope* outer_;
  std::vector<std::pair<std::string_view, Value>> variables_;
};

class Interpreter {
 public:
  Interpreter(const Dict& variables, int64_t max_steps) : steps_left_(max_steps) {
    for (const auto& [name, value] : variables) given_.Set(name.Text().bytes(), value);
  }

  SourcedText Run(const Block& block) { return Capture(block, globals_); }
  int line() const { return line_; }

 private:
  enum class Flow { kNext, kBreak, kContinue };

  void Charge(int64_t steps) {
    steps_left_ -= steps;
    if (steps_left_ < 0) throw Error("rendering takes too many steps");
  }
  Value Charged(Value value) {
    Charge(value.size() / kBytesPerStep);
    return value;
  }
  [[nodiscard]] auto Enter() {
    Charge(1);
    if (++depth_ > kMaxDepth) throw Error(absl::StrCat("calls are nested deeper than ", kMaxDepth));
    return absl::Cleanup([this] { --depth_; });
  }

  SourcedText Capture(const Block& block, Scope& scope) {
    SourcedText out;
    if (Execute(block, scope, out) != Flow::kNext) throw Error("break or continue is outside a loop");
    return out;
  }

  Flow Execute(const Block& block, Scope& scope, SourcedText& out) {
    for (const Statement& statement : block) {
      if (const Flow flow = Execute(statement, scope, out); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  Flow Execute(const Statement& statement, Scope& scope, SourcedText& out) {
    const auto entered = Enter();
    line_ = statement.line;
    const auto value = [&] { return Evaluate(statement.expressions[0], scope); };
    switch (statement.kind) {
      case Statement::kOutput:
        Print(Charged(value()), out);
        break;
      case Statement::kIf:
        return Execute(value().Truthy() ? statement.body : statement.otherwise, scope, out);
      case Statement::kFor:
        return Loop(statement, scope, out);
      case Statement::kSet:
        scope.Unpack(statement.names, value());
        break;
      case Statement::kSetAttribute:
        SetAttribute(scope.Get(statement.names[0]), statement.names[1], value());
        break;
      case Statement::kSetBlock: {
        Scope inner(&scope);
        scope.Unpack(statement.names, Capture(statement.body, inner));
        break;
      }
      case Statement::kMacro:
        scope.Set(statement.names[0], &statement);
        break;
      case Statement::kGroup:
        return Execute(statement.body, scope, out);
      case Statement::kBreak:
        return Flow::kBreak;
      case Statement::kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  static void SetAttribute(const Value& target, std::string_view name, Value value) {
    const Value::Namespace* names = target.If<Value::Namespace>();
    if (!names) throw Error(absl::StrCat("cannot set an attribute of ", target.TypeName()));
    Assign(**names, Word(name), std::move(value));
  }

  std::shared_ptr<const List> LoopItems(const Statement& loop, const Scope& scope) {
    std::shared_ptr<const List> items = Evaluate(loop.expressions[0], scope).Items();
    Charge(items->size());
    if (loop.expressions.size() == 1) return items;
    auto kept = std::make_shared<List>();
    for (const Value& item : *items) {
      Scope inner(&scope);
      inner.Unpack(loop.names, item);
      if (Evaluate(loop.expressions[1], inner).Truthy()) kept->push_back(item);
    }
    return kept;
  }

  Flow Loop(const Statement& loop, Scope& scope, SourcedText& out) {
    const std::shared_ptr<const List> items = LoopItems(loop, scope);
    for (int64_t index = 0; index < std::ssize(*items); ++index) {
      Scope inner(&scope);
      inner.Set("loop", Value::Loop{items, index});
      inner.Unpack(loop.names, (*items)[index]);
      if (Execute(loop.body, inner, out) == Flow::kBreak) break;
    }
    Scope inner(&scope);
    return items->empty() ? Execute(loop.otherwise, inner, out) : Flow::kNext;
  }

  Value Evaluate(const Expression& expression, const Scope& scope) {
    const auto entered = Enter();
    const auto operand = [&](size_t index) { return Evaluate(expression.operands[index], scope); };
    switch (expression.kind) {
      case Expression::kLiteral:
        return expression.value;
      case Expression::kVariable:
        return scope.Get(expression.name);
      case Expression::kList:
        return EvaluateArguments(expression.operands, scope).positional;
      case Expression::kDict:
        return MakeDict(EvaluateArguments(expression.operands, scope).positional);
      case Expression::kIndex:
        return Index(operand(0), operand(1));
      case Expression::kSlice:
        return Charged(operand(0)).Slice(operand(1), operand(2), operand(3));
      case Expression::kNot:
        return !operand(0).Truthy();
      case Expression::kAnd:
      case Expression::kOr: {
        Value left = operand(0);
        return left.Truthy() == (expression.kind == Expression::kOr) ? left : operand(1);
      }
      case Expression::kConditional:
        return operand(operand(0).Truthy() ? 1 : 2);
      case Expression::kOperator:
        return Charged(ApplyOperator(expression.name, Charged(operand(0)), Charged(operand(1))));
      case Expression::kCall:
        return Charged(Call(expression.name, EvaluateArguments(expression.operands, scope), scope));
      case Expression::kMethod:
      case Expression::kFilter:
      case Expression::kTest:
        return Apply(expression, scope);
      case Expression::kNamed:
        return operand(0);
    }
    return {};
  }

  Arguments EvaluateArguments(std::span<const Expression> expressions, const Scope& scope) {
    Arguments arguments;
    for (const Expression& expression : expressions) {
      Value value = Evaluate(expression, scope);
      if (expression.kind == Expression::kNamed) {
        Assign(arguments.named, expression.value, std::move(value));
      } else {
        arguments.positional.push_back(std::move(value));
      }
    }
    return arguments;
  }

  static Dict MakeDict(const List& keys_and_values) {
    Dict dict;
    for (size_t i = 0; i < keys_and_values.size(); i += 2)
      Assign(dict, keys_and_values[i], keys_and_values[i + 1]);
    return dict;
  }

  Value Index(const Value& subject, const Value& key) {
    if (subject.If<Dict>()) Charge(subject.Length() / 8);
    return subject.If<SourcedText>() ? Charged(subject).At(key) : subject.At(key);
  }

  Value Apply(const Expression& expression, const Scope& scope) {
    const Value subject = Evaluate(expression.operands[0], scope);
    const Arguments arguments = EvaluateArguments(std::span(expression.operands).subspan(1), scope);
    if (expression.kind == Expression::kTest) return ApplyTest(expression.name, subject, arguments);
    if (expression.kind == Expression::kMethod)
      return Charged(CallMethod(expression.name, Charged(subject), arguments));
    // Templates take the length of the whole conversation once for each message.
    const bool takes_no_time = expression.name == "length" && subject.If<List>();
    return Charged(ApplyFilter(expression.name, takes_no_time ? subject : Charged(subject), arguments));
  }

  Value Call(std::string_view name, const Arguments& arguments, const Scope& scope) {
    if (const Value callee = scope.Get(name); callee.If<Value::Macro>()) {
      return CallMacro(**callee.If<Value::Macro>(), arguments);
    }
    if (name == "namespace") return &namespaces_.emplace_back(arguments.named);
    return CallFunction(name, arguments);
  }

  Value CallMacro(const Statement& macro, const Arguments& arguments) {
    const std::span<const std::string> parameters = std::span(macro.names).subspan(1);
    if (arguments.positional.size() > parameters.size()) {
      throw Error(absl::StrCat("too many arguments for ", macro.names[0]));
    }
    Scope scope(&globals_);
    for (size_t i = 0; i < parameters.size(); ++i) {
      scope.Set(parameters[i], arguments.Get(i, parameters[i], Evaluate(macro.expressions[i], scope)));
    }
    const int caller_line = line_;
    SourcedText out = Capture(macro.body, scope);
    line_ = caller_line;
    return out;
  }

  Scope given_{nullptr};
  Scope globals_{&given_};
  std::deque<Dict> namespaces_;
  int64_t steps_left_;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

absl::StatusOr<Template> Template::Parse(std::string_view source) {
  try {
    return Template(jinja::Parse(source));
  } catch (const Error& error) {
    return absl::InvalidArgumentError(absl::StrCat("chat template: ", error.what()));
  }
}

absl::StatusOr<SourcedText> Template::Render(const Dict& variables, int64_t max_steps) const {
  Interpreter interpreter(variables, max_steps);
  try {
    return interpreter.Run(block_);
  } catch (const Error& error) {
    return absl::InvalidArgumentError(
        absl::StrCat("chat template: line ", interpreter.line(), ": ", error.what()));
  }
}

}  // namespace mekong::coordinator::jinja
