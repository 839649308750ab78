#include "coordinator/text/jinja/builtins.h"

#include <utf8proc.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "coordinator/text/jinja/print.h"
#include "coordinator/text/jinja/strings.h"

namespace mekong::coordinator::jinja {
namespace {

constexpr int64_t kMaxRange = 100'000;  // as in Jinja's sandbox
constexpr int64_t kMaxIndent = 64;

using In = const Value&;
using Args = const Arguments&;

struct Builtin {
  std::string_view name;
  Value (*apply)(In, Args);
};

Value Apply(std::span<const Builtin> table, std::string_view kind, std::string_view name, In value,
            Args args) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  if (found == table.end()) throw Error(absl::StrCat("the ", kind, " `", name, "` is not supported"));
  return found->apply(value, args);
}

// Follows a dotted path, such as "function.name".
Value Attribute(Value value, In path) {
  if (!path.If<SourcedText>()) return value.At(path);
  for (const Value& key : Split(path.Text(), Word("."), -1)) value = value.At(key);
  return value;
}

Arguments From(Args args, size_t first) {
  if (first >= args.positional.size()) return {.named = args.named};
  return {List(args.positional.begin() + first, args.positional.end()), args.named};
}

template <Ends kEnds>
Value StripEnds(In value, Args args) {
  return Strip(ToText(value), kEnds, args.Get(0, "chars"));
}

template <int32_t (*kMap)(int32_t)>
Value ChangeCase(In value, Args) {
  return MapCharacters(ToText(value), kMap);
}

Value Capitalize(In value, Args) {
  const Value text = ToText(value), one = int64_t{1};
  return ApplyOperator("~", MapCharacters(text.Slice({}, one, {}).Text(), utf8proc_totitle),
                       MapCharacters(text.Slice(one, {}, {}).Text(), utf8proc_tolower));
}

Value Replace(In value, Args args) {
  const int64_t limit = args.Get(2, "count", int64_t{-1}).Integer();
  return Join(Split(ToText(value), ToText(args.Get(0, "old")), limit), ToText(args.Get(1, "new")));
}

template <bool kAtStart>
Value HasAffix(In value, Args args) {
  const Value affixes = args.Get(0, "");
  const std::string& text = value.Text().bytes();
  return std::ranges::any_of(affixes.If<List>() ? *affixes.If<List>() : List{affixes}, [&](In affix) {
    return kAtStart ? text.starts_with(affix.Text().bytes()) : text.ends_with(affix.Text().bytes());
  });
}

Value Pairs(In value, Args) {
  List pairs;
  if (!value.defined()) return pairs;
  for (const auto& [key, item] : value.Entries()) pairs.emplace_back(List{key, item});
  return pairs;
}

Value Values(In value, Args) {
  List values;
  for (const auto& entry : value.Entries()) values.push_back(entry.second);
  return values;
}

Value ToList(In value, Args) { return *value.Items(); }

Value Length(In value, Args) { return value.Length(); }

Value Default(In value, Args args) {
  const bool missing = args.Get(1, "boolean").Truthy() ? !value.Truthy() : !value.defined();
  return missing ? args.Get(0, "default_value", Word("")) : value;
}

Value Integer(In value, Args args) {
  if (value.IsInteger()) return value.Integer();
  double number = value.If<double>() ? value.Number() : NAN;
  if (value.If<SourcedText>() && !absl::SimpleAtod(value.Text().bytes(), &number)) number = NAN;
  return std::abs(number) < 0x1p63 ? static_cast<int64_t>(number) : args.Get(0, "default", int64_t{0});
}

Value Json(In value, Args args) {
  JsonStyle style{.ensure_ascii = args.Get(0, "ensure_ascii").Truthy(),
                  .sort_keys = args.Get(3, "sort_keys").Truthy()};
  if (const Value indent = args.Get(1, "indent"); indent.given()) {
    style.indent = std::clamp<int64_t>(indent.Integer(), 0, kMaxIndent);
    style.item_separator = ",";
  }
  if (const Value separators = args.Get(2, "separators"); separators.given()) {
    style.item_separator = separators.At(int64_t{0}).Text().bytes();
    style.key_separator = separators.At(int64_t{1}).Text().bytes();
  }
  return {ToJson(value, style), Source::kUser};
}

Value Map(In value, Args args) {
  const Value path = args.Get(SIZE_MAX, "attribute"), otherwise = args.Get(SIZE_MAX, "default");
  const Arguments rest = From(args, 1);
  List mapped;
  size_t size = 0;
  for (const auto items = value.Items(); const Value& item : *items) {
    Value result =
        path.defined() ? Attribute(item, path) : ApplyFilter(args.Get(0, "").Text().bytes(), item, rest);
    CheckSize(size += result.size());
    mapped.push_back(result.defined() ? result : otherwise);
  }
  return mapped;
}

// select, reject, selectattr and rejectattr.
template <bool kKeep, bool kByAttribute>
Value Select(In value, Args args) {
  const Value test = args.Get(kByAttribute, "");
  const Arguments rest = From(args, kByAttribute + 1);
  List kept;
  if (!value.Truthy()) return kept;
  for (const auto items = value.Items(); const Value& item : *items) {
    const Value subject = kByAttribute ? Attribute(item, args.Get(0, "")) : item;
    const bool passes = test.defined() ? ApplyTest(test.Text().bytes(), subject, rest) : subject.Truthy();
    if (passes == kKeep) kept.push_back(item);
  }
  return kept;
}

Value JoinItems(In value, Args args) {
  const Value path = args.Get(1, "attribute");
  const Value items = path.given() ? Map(value, {.named = {{Word("attribute"), path}}}) : value;
  return Join(*items.Items(), ToText(args.Get(0, "d")));
}

Value Range(In, Args args) {
  const bool from_zero = args.positional.size() == 1;
  const int64_t stop = args.Get(from_zero ? 0 : 1, "").Integer(),
                step = args.Get(2, "", int64_t{1}).Integer();
  List range;
  for (__int128 i = from_zero ? 0 : args.Get(0, "").Integer(); step > 0 ? i < stop : i > stop; i += step) {
    if (range.size() == kMaxRange) throw Error(absl::StrCat("a range exceeds ", kMaxRange, " items"));
    range.emplace_back(static_cast<int64_t>(i));
  }
  return range;
}

template <typename T>
Value Is(In value, Args) {
  return value.If<T>() != nullptr;
}

Value Equals(In value, Args args) { return value == args.Get(0, "other"); }

constexpr Builtin kFilters[] = {
    {"capitalize", Capitalize},
    {"count", Length},
    {"d", Default},
    {"default", Default},
    {"first", [](In value, Args) { return ToList(value, {}).At(int64_t{0}); }},
    {"int", Integer},
    {"items", Pairs},
    {"join", JoinItems},
    {"last", [](In value, Args) { return ToList(value, {}).At(int64_t{-1}); }},
    {"length", Length},
    {"list", ToList},
    {"lower", ChangeCase<utf8proc_tolower>},
    {"map", Map},
    {"reject", Select<false, false>},
    {"rejectattr", Select<false, true>},
    {"replace", Replace},
    {"reverse", [](In value, Args) { return value.Slice({}, {}, int64_t{-1}); }},
    {"safe", [](In value, Args) -> Value { return ToText(value); }},
    {"select", Select<true, false>},
    {"selectattr", Select<true, true>},
    {"string", [](In value, Args) -> Value { return ToText(value); }},
    {"tojson", Json},
    {"trim", StripEnds<Ends::kBoth>},
    {"upper", ChangeCase<utf8proc_toupper>},
};

constexpr Builtin kTests[] = {
    {"==", Equals},
    {"boolean", Is<bool>},
    {"defined", [](In value, Args) -> Value { return value.defined(); }},
    {"eq", Equals},
    {"equalto", Equals},
    {"even", [](In value, Args) -> Value { return value.Integer() % 2 == 0; }},
    {"false", [](In value, Args) -> Value { return value.If<bool>() && !value.Truthy(); }},
    {"float", Is<double>},
    {"in", [](In value, Args args) { return ApplyOperator("in", value, args.Get(0, "seq")); }},
    {"integer", Is<int64_t>},
    {"iterable", [](In value, Args) -> Value { return value.IsIterable(); }},
    {"mapping", Is<Dict>},
    {"ne", [](In value, Args args) -> Value { return value != args.Get(0, "other"); }},
    {"none", Is<Value::None>},
    {"number", [](In value, Args) -> Value { return value.IsNumber(); }},
    {"odd", [](In value, Args) -> Value { return value.Integer() % 2 != 0; }},
    {"sequence", [](In value, Args) -> Value { return value.IsIterable(); }},
    {"string", Is<SourcedText>},
    {"true", [](In value, Args) -> Value { return value.If<bool>() && value.Truthy(); }},
    {"undefined", Is<Value::Undefined>},
};

constexpr Builtin kStringMethods[] = {
    {"capitalize", Capitalize},
    {"endswith", HasAffix<false>},
    {"join", [](In value, Args args) -> Value { return Join(*args.Get(0, "").Items(), value.Text()); }},
    {"lower", ChangeCase<utf8proc_tolower>},
    {"lstrip", StripEnds<Ends::kLeft>},
    {"replace", Replace},
    {"rstrip", StripEnds<Ends::kRight>},
    {"split",
     [](In value, Args args) -> Value {
       return Split(value.Text(), args.Get(0, "sep"), args.Get(1, "maxsplit", int64_t{-1}).Integer());
     }},
    {"startswith", HasAffix<true>},
    {"strip", StripEnds<Ends::kBoth>},
    {"upper", ChangeCase<utf8proc_toupper>},
};

constexpr Builtin kDictMethods[] = {
    {"get",
     [](In value, Args args) {
       const Value* found = Find(value.Entries(), args.Get(0, ""));
       return found ? *found : args.Get(1, "", Value::None{});
     }},
    {"items", Pairs},
    {"keys", ToList},
    {"values", Values},
};

constexpr Builtin kFunctions[] = {
    {"dict", [](In, Args args) -> Value { return args.named; }},
    {"raise_exception", [](In, Args args) -> Value { throw Error(ToText(args.Get(0, "message")).bytes()); }},
    {"range", Range},
    {"strftime_now",
     [](In, Args args) -> Value {
       const std::string now =
           absl::FormatTime(args.Get(0, "format").Text().bytes(), absl::Now(), absl::LocalTimeZone());
       return {now, Source::kUser};
     }},
};

}  // namespace

Value Arguments::Get(size_t index, std::string_view name, Value otherwise) const {
  if (index < positional.size()) return positional[index];
  for (const auto& [key, value] : named) {
    if (key.Text().bytes() == name) return value;
  }
  return otherwise;
}

Value ApplyFilter(std::string_view name, In value, Args args) {
  return Apply(kFilters, "filter", name, value, args);
}

bool ApplyTest(std::string_view name, In value, Args args) {
  return Apply(kTests, "test", name, value, args).Truthy();
}

Value CallMethod(std::string_view name, In value, Args args) {
  if (value.If<SourcedText>()) return Apply(kStringMethods, "string method", name, value, args);
  if (value.If<Dict>()) return Apply(kDictMethods, "dict method", name, value, args);
  throw Error(absl::StrCat(value.TypeName(), " has no method `", name, "`"));
}

Value CallFunction(std::string_view name, Args args) { return Apply(kFunctions, "function", name, {}, args); }

}  // namespace mekong::coordinator::jinja
