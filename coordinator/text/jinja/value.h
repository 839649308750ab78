// The values that a template computes with. They behave as Python's do; a tuple is a list.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "coordinator/text/sourced_text.h"

namespace mekong::coordinator::jinja {

// Unwinds to Template, whose methods return it as a Status.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline constexpr size_t kMaxValueSize = 64 << 20;  // also the output's
inline constexpr int kMaxValueDepth = 128;

void CheckSize(size_t size);

class Value;
struct Statement;
using List = std::vector<Value>;
using Dict = std::vector<std::pair<Value, Value>>;  // in order of insertion

// Immutable, and cheap to copy. Strings are valid UTF-8.
class Value {
 public:
  struct Undefined {};
  struct None {};
  struct Loop {
    std::shared_ptr<const List> items;
    int64_t index;
  };
  using Namespace = Dict*;  // the one thing that a template can change; the interpreter owns it
  using Macro = const Statement*;

  Value() = default;
  Value(None none) : data_(none) {}
  Value(bool flag) : data_(flag) {}
  Value(int64_t integer) : data_(integer) {}
  Value(double number) : data_(number) {}
  Value(SourcedText text);
  Value(std::string_view text, Source source) : Value(SourcedText(std::string(text), source)) {}
  Value(List list);
  Value(Dict dict);
  Value(Loop loop) : data_(std::move(loop)) {}
  Value(Namespace names) : data_(names) {}
  Value(Macro macro) : data_(macro) {}
  Value(const char*) = delete;
  Value(const Value&);
  Value(Value&&) noexcept;
  Value& operator=(const Value&);
  Value& operator=(Value&&) noexcept;
  ~Value();

  // Null if the value is of another type.
  template <typename T>
  const T* If() const {
    if constexpr (std::is_same_v<T, SourcedText> || std::is_same_v<T, List> || std::is_same_v<T, Dict>) {
      const auto* shared = std::get_if<std::shared_ptr<const T>>(&data_);
      return shared ? shared->get() : nullptr;
    } else {
      return std::get_if<T>(&data_);
    }
  }
  bool defined() const { return !If<Undefined>(); }
  bool given() const { return defined() && !If<None>(); }
  bool IsInteger() const { return If<int64_t>() || If<bool>(); }
  bool IsNumber() const { return IsInteger() || If<double>(); }
  bool IsIterable() const { return !defined() || If<SourcedText>() || If<List>() || If<Dict>(); }
  std::string_view TypeName() const;

  // These throw if the value is of another type.
  int64_t Integer() const;
  double Number() const;
  const SourcedText& Text() const;
  const Dict& Entries() const;
  // What a loop over it yields.
  std::shared_ptr<const List> Items() const;
  int64_t Length() const;

  bool Truthy() const;
  // value[key] or value.key; undefined if there is none.
  Value At(const Value& key) const;
  Value Slice(const Value& start, const Value& stop, const Value& step) const;
  // Roughly the bytes that it takes to write the whole value out, which bounds the work of any operation.
  size_t size() const { return size_; }

  bool operator==(const Value& other) const;
  bool operator<(const Value& other) const;

 private:
  [[noreturn]] void Expected(std::string_view type) const;
  void Include(const Value& element);

  std::variant<Undefined, None, bool, int64_t, double, std::shared_ptr<const SourcedText>,
               std::shared_ptr<const List>, std::shared_ptr<const Dict>, Loop, Namespace, Macro>
      data_;
  uint32_t size_ = 16;
  int depth_ = 0;
};

// Null if there is no such key.
const Value* Find(const Dict& dict, const Value& key);
void Assign(Dict& dict, Value key, Value value);

// A name or other fixed text of ours.
inline Value Word(std::string_view text) { return {text, Source::kTemplate}; }

}  // namespace mekong::coordinator::jinja
