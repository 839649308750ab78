// Regular expressions in ECMAScript's syntax, without look-around, back-references or Unicode properties.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

namespace mekong::coordinator::grammar {

// Code points, surrogates aside.
class CharacterSet {
 public:
  using Range = std::pair<int32_t, int32_t>;  // both ends included

  CharacterSet() = default;
  explicit CharacterSet(std::vector<Range> ranges);
  static CharacterSet Of(std::string_view ascii);

  CharacterSet operator|(const CharacterSet& other) const;
  CharacterSet operator~() const;
  CharacterSet operator-(const CharacterSet& other) const { return ~(~*this | other); }
  CharacterSet operator&(const CharacterSet& other) const { return *this - ~other; }

  bool empty() const { return ranges_.empty(); }
  int size() const;
  const std::vector<Range>& ranges() const { return ranges_; }

 private:
  std::vector<Range> ranges_;  // rising, with gaps between them
};

// A count that saturates at kUnbounded.
inline constexpr int64_t kUnbounded = int64_t{1} << 30;
struct Counts {
  int64_t min = 0, max = kUnbounded;
  bool operator==(const Counts&) const = default;
};

// One character of a set, or a group of alternative sequences; either may be repeated.
struct Piece {
  bool is_group() const { return !alternatives.empty(); }

  CharacterSet characters;
  std::vector<std::vector<Piece>> alternatives;
  Counts repeats = {1, 1};
};
using Sequence = std::vector<Piece>;

enum class Match { kWhole, kAnywhere };

// What the whole of a matching text looks like.
Sequence ParseRegex(std::string_view pattern, Match match);

// Narrows `sequence` to texts of such a length, by bounding its freest piece; false if that cannot do it.
bool LimitLength(Sequence& sequence, Counts length);

}  // namespace mekong::coordinator::grammar
