// A prompt's images and pairs of frames.
#pragma once

#include <algorithm>
#include <span>
#include <string>

#include "proto/step.pb.h"

namespace mekong::coordinator {

struct PromptMedium {
  wire::Medium layout;  // keys are of one length
  std::string pixels;

  int Begin() const { return layout.position(); }
  int Tokens() const { return layout.rows() * layout.columns(); }
  int End() const { return Begin() + Tokens(); }
};

// Those that have tokens in [begin, end).
inline std::span<const PromptMedium> MediaWithin(std::span<const PromptMedium> media, int begin, int end) {
  const auto first = std::ranges::upper_bound(media, begin, {}, &PromptMedium::End);
  return {first, std::ranges::lower_bound(first, media.end(), end, {}, &PromptMedium::Begin)};
}

}  // namespace mekong::coordinator
