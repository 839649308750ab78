#include "coordinator/text/jinja/value.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "coordinator/text/utf8.h"

namespace mekong::coordinator::jinja {
namespace {

// Where each character starts, and then where the last ends.
std::vector<uint32_t> CharacterOffsets(const std::string& text) {
  std::vector<uint32_t> offsets;
  for (size_t at = 0; at < text.size(); at += CharacterLength(text[at])) offsets.push_back(at);
  offsets.push_back(text.size());
  return offsets;
}

Value LoopAttribute(const Value::Loop& loop, std::string_view name) {
  const int64_t index = loop.index, length = loop.items->size();
  if (name == "index") return index + 1;
  if (name == "index0") return index;
  if (name == "revindex") return length - index;
  if (name == "revindex0") return length - index - 1;
  if (name == "first") return index == 0;
  if (name == "last") return index == length - 1;
  if (name == "length") return length;
  if (name == "previtem" && index > 0) return (*loop.items)[index - 1];
  if (name == "nextitem" && index < length - 1) return (*loop.items)[index + 1];
  return {};
}

}  // namespace

void CheckSize(size_t size) {
  if (size > kMaxValueSize) throw Error(absl::StrCat("a value exceeds ", kMaxValueSize >> 20, " MiB"));
}

Value::Value(const Value&) = default;
Value::Value(Value&&) noexcept = default;
Value& Value::operator=(const Value&) = default;
Value& Value::operator=(Value&&) noexcept = default;
Value::~Value() = default;

Value::Value(SourcedText text) {
  CheckSize(text.size());
  size_ += text.size();
  data_ = std::make_shared<const SourcedText>(std::move(text));
}

Value::Value(List list) {
  for (const Value& item : list) Include(item);
  data_ = std::make_shared<const List>(std::move(list));
}

Value::Value(Dict dict) {
  for (const auto& [key, value] : dict) {
    Include(key);
    Include(value);
  }
  data_ = std::make_shared<const Dict>(std::move(dict));
}

void Value::Include(const Value& element) {
  if (element.If<Loop>()) throw Error("`loop` cannot be put in a list or dict");
  size_ += element.size_;
  CheckSize(size_);
  depth_ = std::max(depth_, element.depth_ + 1);
  if (depth_ > kMaxValueDepth) throw Error(absl::StrCat("a value is nested deeper than ", kMaxValueDepth));
}

std::string_view Value::TypeName() const {
  static constexpr std::array kNames = {"an undefined value",
                                        "none",
                                        "a boolean",
                                        "an integer",
                                        "a float",
                                        "a string",
                                        "a list",
                                        "a dict",
                                        "a loop",
                                        "a namespace",
                                        "a macro"};
  return kNames[data_.index()];
}

void Value::Expected(std::string_view type) const {
  throw Error(absl::StrCat("expected ", type, ", not ", TypeName()));
}

int64_t Value::Integer() const {
  if (!IsInteger()) Expected("an integer");
  return If<bool>() ? *If<bool>() : *If<int64_t>();
}

double Value::Number() const {
  if (!IsNumber()) Expected("a number");
  return If<double>() ? *If<double>() : static_cast<double>(Integer());
}

const SourcedText& Value::Text() const {
  if (!If<SourcedText>()) Expected("a string");
  return *If<SourcedText>();
}

const Dict& Value::Entries() const {
  if (!If<Dict>()) Expected("a dict");
  return *If<Dict>();
}

std::shared_ptr<const List> Value::Items() const {
  if (const auto* list = std::get_if<std::shared_ptr<const List>>(&data_)) return *list;
  if (!IsIterable()) Expected("something to loop over");
  auto items = std::make_shared<List>();
  if (const Dict* dict = If<Dict>()) {
    for (const auto& entry : *dict) items->push_back(entry.first);
  } else if (const SourcedText* text = If<SourcedText>()) {
    CheckSize(text->size() * sizeof(SourcedText));
    for (size_t at = 0, length = 0; at < text->size(); at += length) {
      length = CharacterLength(text->bytes()[at]);
      items->emplace_back(text->Slice(at, length));
    }
  }
  return items;
}

int64_t Value::Length() const {
  if (const SourcedText* text = If<SourcedText>()) {
    return text->size() - std::ranges::count_if(text->bytes(), IsContinuationByte);
  }
  return If<Dict>() ? If<Dict>()->size() : Items()->size();
}

bool Value::Truthy() const {
  if (IsNumber()) return Number() != 0;
  if (If<SourcedText>()) return Text().size() > 0;
  return IsIterable() ? Length() > 0 : given();
}

Value Value::At(const Value& key) const {
  if (!defined()) {
    throw Error(
        absl::StrCat("an undefined value has no ", key.If<SourcedText>() ? key.Text().bytes() : "items"));
  }
  if (const Dict* dict = If<Namespace>() ? *If<Namespace>() : If<Dict>()) {
    const Value* value = Find(*dict, key);
    return value ? *value : Value();
  }
  if (If<Loop>() && key.If<SourcedText>()) return LoopAttribute(*If<Loop>(), key.Text().bytes());
  if (!IsIterable() || !key.IsInteger()) return {};
  const int64_t length = Length(), index = key.Integer() + (key.Integer() < 0 ? length : 0);
  if (index < 0 || index >= length) return {};
  return If<List>() ? (*If<List>())[index] : Slice(index, index + 1, None{});
}

Value Value::Slice(const Value& start, const Value& stop, const Value& step) const {
  if (!If<List>() && !If<SourcedText>()) Expected("a list or string to slice");
  const int64_t length = Length();
  const int64_t stride = step.given() ? std::clamp(step.Integer(), -length - 1, length + 1) : 1;
  if (stride == 0) throw Error("a slice's step cannot be zero");
  const int64_t low = stride > 0 ? 0 : -1, high = length + low;
  const auto bound = [&](const Value& value, int64_t otherwise) {
    if (!value.given()) return otherwise;
    return std::clamp(value.Integer() + (value.Integer() < 0 ? length : 0), low, high);
  };
  const int64_t first = bound(start, stride > 0 ? low : high), end = bound(stop, stride > 0 ? high : low);
  const auto inside = [&](int64_t index) { return stride > 0 ? index < end : index > end; };

  if (const List* list = If<List>()) {
    List slice;
    for (int64_t i = first; inside(i); i += stride) slice.push_back((*list)[i]);
    return slice;
  }
  const std::vector<uint32_t> offsets = CharacterOffsets(Text().bytes());
  SourcedText slice;
  for (int64_t i = first; inside(i); i += stride)
    slice.Append(Text(), offsets[i], offsets[i + 1] - offsets[i]);
  return slice;
}

bool Value::operator==(const Value& other) const {
  if (IsInteger() && other.IsInteger()) return Integer() == other.Integer();
  if (IsNumber() && other.IsNumber()) return Number() == other.Number();
  if (data_.index() != other.data_.index()) return false;
  if (If<SourcedText>()) return Text().bytes() == other.Text().bytes();
  if (If<List>()) return *If<List>() == *other.If<List>();
  if (If<Dict>()) {
    return Length() == other.Length() && std::ranges::all_of(Entries(), [&](const auto& entry) {
             const Value* value = Find(other.Entries(), entry.first);
             return value && *value == entry.second;
           });
  }
  if (If<Namespace>()) return *If<Namespace>() == *other.If<Namespace>();
  return !given();
}

bool Value::operator<(const Value& other) const {
  if (If<SourcedText>()) return Text().bytes() < other.Text().bytes();
  return IsInteger() && other.IsInteger() ? Integer() < other.Integer() : Number() < other.Number();
}

const Value* Find(const Dict& dict, const Value& key) {
  for (const auto& entry : dict) {
    if (entry.first == key) return &entry.second;
  }
  return nullptr;
}

void Assign(Dict& dict, Value key, Value value) {
  for (auto& entry : dict) {
    if (entry.first == key) {
      entry.second = std::move(value);
      return;
    }
  }
  dict.emplace_back(std::move(key), std::move(value));
}

}  // namespace mekong::coordinator::jinja
