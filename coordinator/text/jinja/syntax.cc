#include "coordinator/text/jinja/syntax.h"

#include <algorithm>
#include <initializer_list>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "coordinator/text/jinja/lexer.h"

namespace mekong::coordinator::jinja {
namespace {

constexpr int kMaxNesting = 100;

using Words = std::initializer_list<std::string_view>;
using enum Expression::Kind;

Expression Literal(Value value) { return {.value = std::move(value)}; }

// Recursive descent; the expressions' methods run from the loosest binding to the tightest.
class Parser {
 public:
  explicit Parser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  // Stops inside the first tag that starts with one of `ends`, before that word.
  Block ParseBlock(Words ends) {
    const auto nested = Nest();
    Block block;
    while (!At(Token::kEnd)) {
      const Token& token = Next();
      if (token.kind == Token::kText) {
        block.push_back({Statement::kOutput, token.line, {}, {Literal(Word(token.text))}});
      } else if (token.kind == Token::kOpenOutput) {
        block.push_back({Statement::kOutput, token.line, {}, {ParseTuple()}});
        Close();
      } else if (AtAny(ends)) {
        return block;
      } else {
        block.push_back(ParseStatement());
        Close();
      }
    }
    if (ends.size() > 0) Unexpected(*ends.begin());
    return block;
  }

 private:
  const Token& Peek(size_t ahead = 0) const { return tokens_[std::min(next_ + ahead, tokens_.size() - 1)]; }
  const Token& Next() { return At(Token::kEnd) ? Peek() : tokens_[next_++]; }
  bool At(Token::Kind kind) const { return Peek().kind == kind; }
  bool At(std::string_view word, size_t ahead = 0) const {
    return (Peek(ahead).kind == Token::kName || Peek(ahead).kind == Token::kSymbol) &&
           Peek(ahead).text == word;
  }
  bool AtAny(Words words) const {
    return std::ranges::any_of(words, [&](std::string_view word) { return At(word); });
  }
  bool Take(std::string_view word) { return At(word) && ++next_; }

  [[noreturn]] void Unexpected(std::string_view expected) const {
    SyntaxError(Peek().line, absl::StrCat("expected ", expected, ", not ", Peek().text));
  }
  void Expect(std::string_view word) {
    if (!Take(word)) Unexpected(word);
  }
  const std::string& Name() {
    if (!At(Token::kName)) Unexpected("a name");
    return Next().text;
  }
  void Close() {
    if (!At(Token::kClose)) Unexpected("the end of the tag");
    Next();
  }

  void CheckNesting(int depth) const {
    if (depth > kMaxNesting) SyntaxError(Peek().line, absl::StrCat("nested deeper than ", kMaxNesting));
  }
  struct Unnest {
    ~Unnest() { --depth; }
    int& depth;
  };
  [[nodiscard]] Unnest Nest() {
    CheckNesting(++depth_);
    return {depth_};
  }

  void Add(Expression& node, Expression operand) const {
    node.height = std::max(node.height, operand.height + 1);
    CheckNesting(node.height);
    node.operands.push_back(std::move(operand));
  }
  template <typename... Operands>
  Expression Node(Expression::Kind kind, std::string_view name, Operands... operands) const {
    Expression node{kind, std::string(name)};
    (Add(node, std::move(operands)), ...);
    return node;
  }

  // Parses items with commas between them, through `close`.
  void Separated(std::string_view close, const auto& parse_item) {
    while (!Take(close)) {
      parse_item();
      if (!At(close)) Expect(",");
    }
  }

  // Statements stop before the end of their last tag.
  Statement ParseStatement() {
    const int line = Peek().line;
    if (Take("if")) return ParseIf(line);
    if (Take("for")) return ParseFor(line);
    if (Take("set")) return ParseSet(line);
    if (Take("macro")) return ParseMacro(line);
    if (Take("generation"))
      return {.kind = Statement::kGroup, .line = line, .body = ParseBody("endgeneration")};
    if (Take("break")) return {Statement::kBreak, line};
    if (Take("continue")) return {Statement::kContinue, line};
    SyntaxError(line, absl::StrCat("the tag `", Peek().text, "` is misplaced or not supported"));
  }

  Block ParseBody(std::string_view end) {
    Close();
    Block body = ParseBlock({end});
    Next();
    return body;
  }

  Statement ParseIf(int line) {
    const auto nested = Nest();
    Statement branch{Statement::kIf, line, {}, {ParseExpression()}};
    Close();
    branch.body = ParseBlock({"endif", "elif", "else"});
    const Token& end = Next();
    if (end.text == "elif") branch.otherwise.push_back(ParseIf(end.line));
    if (end.text == "else") branch.otherwise = ParseBody("endif");
    return branch;
  }

  std::vector<std::string> ParseTargets() {
    const bool enclosed = Take("(");
    std::vector<std::string> names = {Name()};
    while (Take(",")) names.push_back(Name());
    if (enclosed) Expect(")");
    return names;
  }

  Statement ParseFor(int line) {
    Statement loop{Statement::kFor, line, ParseTargets()};
    Expect("in");
    loop.expressions.push_back(ParseOr());
    if (Take("if")) loop.expressions.push_back(ParseExpression());
    Close();
    loop.body = ParseBlock({"endfor", "else"});
    if (Next().text == "else") loop.otherwise = ParseBody("endfor");
    return loop;
  }

  Statement ParseSet(int line) {
    Statement set{Statement::kSet, line, ParseTargets()};
    if (At(Token::kClose)) {
      set.kind = Statement::kSetBlock;
      set.body = ParseBody("endset");
      return set;
    }
    if (set.names.size() == 1 && Take(".")) {
      set.kind = Statement::kSetAttribute;
      set.names.push_back(Name());
    }
    Expect("=");
    set.expressions.push_back(ParseTuple());
    return set;
  }

  Statement ParseMacro(int line) {
    Statement macro{Statement::kMacro, line, {Name()}};
    Expect("(");
    Separated(")", [&] {
      macro.names.push_back(Name());
      macro.expressions.push_back(Take("=") ? ParseExpression() : Expression());
    });
    macro.body = ParseBody("endmacro");
    return macro;
  }

  Expression ParseTuple() {
    Expression first = ParseExpression();
    if (!At(",")) return first;
    Expression tuple = Node(kList, "", std::move(first));
    while (Take(",") && !At(")") && !At(Token::kClose)) Add(tuple, ParseExpression());
    return tuple;
  }

  Expression ParseExpression() {
    const auto nested = Nest();
    Expression value = ParseOr();
    while (Take("if")) {
      Expression condition = ParseOr();
      Expression otherwise = Take("else") ? ParseExpression() : Expression();
      value = Node(kConditional, "", std::move(condition), std::move(value), std::move(otherwise));
    }
    return value;
  }

  Expression ParseChain(Expression::Kind kind, Words operators, Expression (Parser::*parse_operand)()) {
    Expression left = (this->*parse_operand)();
    while (AtAny(operators)) {
      const std::string& name = Next().text;
      left = Node(kind, name, std::move(left), (this->*parse_operand)());
    }
    return left;
  }

  Expression ParseOr() { return ParseChain(kOr, {"or"}, &Parser::ParseAnd); }
  Expression ParseAnd() { return ParseChain(kAnd, {"and"}, &Parser::ParseNot); }

  Expression ParseNot() {
    if (!Take("not")) return ParseComparison();
    const auto nested = Nest();
    return Node(kNot, "", ParseNot());
  }

  // Python's chains, a < b < c, are a syntax error.
  Expression ParseComparison() {
    Expression left = ParseSum();
    const bool negated = At("in", 1) && Take("not");
    if (!AtAny({"==", "!=", "<", "<=", ">", ">=", "in"})) return left;
    const std::string& name = Next().text;
    Expression comparison = Node(kOperator, name, std::move(left), ParseSum());
    return negated ? Node(kNot, "", std::move(comparison)) : std::move(comparison);
  }

  Expression ParseSum() { return ParseChain(kOperator, {"+", "-"}, &Parser::ParseConcatenation); }
  Expression ParseConcatenation() { return ParseChain(kOperator, {"~"}, &Parser::ParseProduct); }
  Expression ParseProduct() { return ParseChain(kOperator, {"*", "/", "//", "%"}, &Parser::ParseFiltered); }

  Expression ParseFiltered() {
    Expression value = ParseSigned();
    while (AtAny({"|", "is"})) {
      value = Next().text == "is" ? ParseTest(std::move(value))
                                  : WithArguments(Node(kFilter, Name(), std::move(value)));
    }
    return value;
  }

  Expression ParseTest(Expression subject) {
    const bool negated = Take("not");
    Expression test = Node(kTest, Name(), std::move(subject));
    const bool has_bare_argument = (At(Token::kName) && !AtAny({"and", "or", "if", "else", "is"})) ||
                                   At(Token::kString) || At(Token::kNumber) || AtAny({"[", "{"});
    if (has_bare_argument) {
      Add(test, ParsePostfix());
    } else {
      test = WithArguments(std::move(test));
    }
    return negated ? Node(kNot, "", std::move(test)) : std::move(test);
  }

  Expression WithArguments(Expression call) {
    if (!Take("(")) return call;
    Separated(")", [&] {
      if (!At("=", 1)) return Add(call, ParseExpression());
      const Value name = Word(Name());
      Next();
      Expression named = Node(kNamed, "", ParseExpression());
      named.value = name;
      Add(call, std::move(named));
    });
    return call;
  }

  Expression ParseSigned() {
    if (!AtAny({"-", "+"})) return ParsePostfix();
    const auto nested = Nest();
    const std::string& sign = Next().text;
    return Node(kOperator, sign, Literal(int64_t{0}), ParseSigned());
  }

  Expression ParsePostfix() {
    Expression value = ParsePrimary();
    while (AtAny({".", "["})) {
      if (Next().text == "[") {
        value = ParseSubscript(std::move(value));
      } else if (At("(", 1)) {
        value = WithArguments(Node(kMethod, Name(), std::move(value)));
      } else {
        value =
            Node(kIndex, "", std::move(value), At(Token::kNumber) ? ParseNumber() : Literal(Word(Name())));
      }
    }
    return value;
  }

  Expression ParseSubscript(Expression subject) {
    const auto bound = [&] { return AtAny({":", "]"}) ? Expression() : ParseExpression(); };
    Expression node = Node(kIndex, "", std::move(subject), bound());
    if (Take(":")) {
      node.kind = kSlice;
      Add(node, bound());
      Add(node, Take(":") ? bound() : Expression());
    }
    Expect("]");
    return node;
  }

  Expression ParsePrimary() {
    if (At(Token::kNumber)) return ParseNumber();
    if (At(Token::kName)) return ParseName();
    if (At(Token::kString)) {
      std::string text;
      while (At(Token::kString)) text += Next().text;
      return Literal(Word(text));
    }
    Expression node{kList};
    if (Take("(")) {
      if (!At(")")) node = ParseTuple();
      Expect(")");
    } else if (Take("[")) {
      Separated("]", [&] { Add(node, ParseExpression()); });
    } else if (Take("{")) {
      node.kind = kDict;
      Separated("}", [&] {
        Add(node, ParseExpression());
        Expect(":");
        Add(node, ParseExpression());
      });
    } else {
      Unexpected("an expression");
    }
    return node;
  }

  Expression ParseName() {
    const std::string& name = Name();
    if (name == "true" || name == "True") return Literal(true);
    if (name == "false" || name == "False") return Literal(false);
    if (name == "none" || name == "None") return Literal(Value::None{});
    return At("(") ? WithArguments({kCall, name}) : Expression{kVariable, name};
  }

  Expression ParseNumber() {
    const std::string& text = Next().text;
    if (int64_t integer = 0; absl::SimpleAtoi(text, &integer)) return Literal(integer);
    return Literal(std::strtod(text.c_str(), nullptr));
  }

  std::vector<Token> tokens_;
  size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace

Block Parse(std::string_view source) { return Parser(Lex(source)).ParseBlock({}); }

}  // namespace mekong::coordinator::jinja
