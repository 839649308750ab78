// Text in which each byte remembers who wrote it, so that only the chat template can write a control token.
#pragma once

#include <string>
#include <string_view>
#include <utility>

namespace mekong::coordinator {

// In rising order of what the text may spell.
enum class Source : char {
  kUser,         // users' and tools' messages, schemas and arguments: no control token at all
  kApplication,  // system and assistant messages: tags such as <think>, but no special token
  kTemplate,     // any token
};

class SourcedText {
 public:
  SourcedText() = default;
  SourcedText(std::string bytes, Source source)
      : bytes_(std::move(bytes)), sources_(bytes_.size(), static_cast<char>(source)) {}

  const std::string& bytes() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  Source source(size_t index) const { return static_cast<Source>(sources_[index]); }

  void Append(std::string_view bytes, Source source) {
    bytes_.append(bytes);
    sources_.append(bytes.size(), static_cast<char>(source));
  }
  void Append(const SourcedText& text, size_t begin = 0, size_t count = std::string::npos) {
    bytes_.append(text.bytes_, begin, count);
    sources_.append(text.sources_, begin, count);
  }
  SourcedText Slice(size_t begin, size_t count = std::string::npos) const {
    SourcedText slice;
    slice.Append(*this, begin, count);
    return slice;
  }

 private:
  std::string bytes_;
  std::string sources_;  // one Source a byte
};

}  // namespace mekong::coordinator
