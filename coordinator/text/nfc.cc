#include "coordinator/text/nfc.h"

#include <utf8proc.h>

#include <algorithm>
#include <vector>

#include "coordinator/text/utf8.h"

namespace mekong::coordinator {
namespace {

constexpr auto kCompose = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);

int CombiningClass(int32_t code_point) { return utf8proc_get_property(code_point)->combining_class; }

// Marks, and Hangul's vowels and final consonants.
bool MayJoinPrevious(std::string_view text) {
  if (static_cast<uint8_t>(text[0]) < 0xCC) return false;  // below U+0300
  const int32_t code_point = FirstCodePoint(text);
  const utf8proc_category_t category = utf8proc_category(code_point);
  return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ||
         (code_point >= 0x1161 && code_point <= 0x11C2);
}

bool MayChangeAlone(std::string_view character) {
  if (static_cast<uint8_t>(character[0]) < 0xCC) return false;
  const utf8proc_property_t& property = *utf8proc_get_property(FirstCodePoint(character));
  return property.decomp_seqindex != UINT16_MAX && property.decomp_type == 0;
}

// utf8proc_NFC would do, but it takes quadratic time to order a long run of marks.
std::string Normalize(std::string_view cluster) {
  std::vector<int32_t> points;
  for (; !cluster.empty(); cluster.remove_prefix(CharacterLength(cluster[0]))) {
    int32_t parts[8];
    const auto count =
        utf8proc_decompose_char(FirstCodePoint(cluster), parts, std::size(parts), kCompose, nullptr);
    points.insert(points.end(), parts, parts + count);
  }
  for (auto run = points.begin(); run != points.end();) {
    run = std::find_if(run, points.end(), CombiningClass);
    const auto end = std::find_if_not(run, points.end(), CombiningClass);
    std::ranges::stable_sort(run, end, {}, CombiningClass);
    run = end;
  }
  points.resize(utf8proc_normalize_utf32(points.data(), points.size(), kCompose));
  std::string normal;
  for (const int32_t point : points) AppendCodePoint(point, normal);
  return normal;
}

}  // namespace

SourcedText ToNfc(const SourcedText& text) {
  const std::string_view bytes = text.bytes();
  SourcedText result;
  size_t copied = 0;
  for (size_t begin = 0, end = 0; begin < bytes.size(); begin = end) {
    const size_t second = begin + CharacterLength(bytes[begin]);
    for (end = second; end < bytes.size() && MayJoinPrevious(bytes.substr(end));)
      end += CharacterLength(bytes[end]);
    const std::string_view cluster = bytes.substr(begin, end - begin);
    if (end == second && !MayChangeAlone(cluster)) continue;

    const std::string normal = Normalize(cluster);
    const size_t same = std::ranges::mismatch(cluster, normal).in1 - cluster.begin();
    result.Append(text, copied, begin + same - copied);
    result.Append(std::string_view(normal).substr(same), Source::kUser);
    copied = end;
  }
  result.Append(text, copied);
  return result;
}

}  // namespace mekong::coordinator
