// Where a prompt's media lie, and what they do to its positions.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "kernels/rotation.h"
#include "proto/step.pb.h"

namespace mekong::worker {

inline int Tokens(const wire::Medium& medium) { return medium.rows() * medium.columns(); }
inline int End(const wire::Medium& medium) { return medium.position() + Tokens(medium); }

// Of tokens [begin, end). A medium spreads over height and width from where the text stands, and the text
// goes on past its longer side.
inline std::vector<kernels::RopePosition> RopePositions(std::span<const wire::Medium> media, int begin,
                                                        int end) {
  std::vector<kernels::RopePosition> positions;
  int token = begin, shift = 0;
  const auto text_until = [&](int limit) {
    for (; token < limit; ++token) positions.push_back({token + shift, token + shift, token + shift});
  };
  for (const wire::Medium& medium : media) {
    text_until(std::min(medium.position(), end));
    for (const int origin = medium.position() + shift; token < std::min(End(medium), end); ++token) {
      const int index = token - medium.position();
      positions.push_back({origin, origin + index / medium.columns(), origin + index % medium.columns()});
    }
    shift += std::max(medium.rows(), medium.columns()) - Tokens(medium);
  }
  text_until(end);
  return positions;
}

}  // namespace mekong::worker
