#include "coordinator/text/text_stream.h"

#include <algorithm>
#include <utility>

namespace mekong::coordinator {

TextStream::StopString::StopString(std::string stop) : text(std::move(stop)), borders(text.size() + 1) {
  for (size_t i = 1; i < text.size(); ++i) {
    Advance(text[i]);
    borders[i + 1] = matched;
  }
  matched = 0;
}

bool TextStream::StopString::Advance(char byte) {
  while (matched > 0 && text[matched] != byte) matched = borders[matched];
  if (text[matched] == byte) ++matched;
  if (matched < std::ssize(text)) return false;
  matched = borders[matched];
  return true;
}

TextStream::TextStream(std::span<const std::string> stop) {
  for (const std::string& text : stop) {
    if (!text.empty()) stops_.emplace_back(text);
  }
  // Of two that end at the same byte, the longer starts first.
  std::ranges::stable_sort(stops_, std::greater(), [](const StopString& stop) { return stop.text.size(); });
}

void TextStream::Push(std::string_view bytes, std::string& text, bool may_stop) {
  if (stopped_by_) return;
  size_t scanned = held_.size();
  decoder_.Push(bytes, held_);
  for (; scanned < held_.size(); ++scanned) {
    for (StopString& stop : stops_) {
      if (!stop.Advance(held_[scanned]) || !may_stop) continue;
      text.append(held_, 0, scanned + 1 - stop.text.size());
      stopped_by_ = stop.text;
      return;
    }
  }
  int undecided = 0;
  for (const StopString& stop : stops_) undecided = std::max(undecided, stop.matched);
  text.append(held_, 0, held_.size() - undecided);
  held_.erase(0, held_.size() - undecided);
}

void TextStream::Finish(std::string& text) {
  if (stopped_by_) return;
  text += std::exchange(held_, {});
  decoder_.Finish(text);
  for (StopString& stop : stops_) stop.matched = 0;
}

}  // namespace mekong::coordinator
