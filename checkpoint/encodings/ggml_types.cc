#include "checkpoint/encodings/ggml_types.h"

#include <algorithm>
#include <array>
#include <map>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "checkpoint/encodings/encoding.h"

namespace mekong::checkpoint {
namespace {

using enum kernels::Codes;
using enum kernels::Scaling;
using kernels::kScaleBlock;
using kernels::WeightFormat;

constexpr int kGroup = 32;
constexpr uint64_t kEachByte = 0x0101010101010101;

// The codes of kGroup columns, a byte each.
using Group = std::array<uint64_t, kGroup / 8>;

// From each of 32 bytes, `width` bits from `shift` on.
Group Fields(const uint8_t* bytes, int shift, int width) {
  Group codes;
  for (int i = 0; i < 4; ++i) {
    codes[i] = LoadUnaligned<uint64_t>(bytes + 8 * i) >> shift & kEachByte * ((1 << width) - 1);
  }
  return codes;
}

// The low nibbles of 16 bytes, then the high ones.
Group Nibbles(const uint8_t* bytes) {
  Group codes;
  for (int i = 0; i < 4; ++i)
    codes[i] = LoadUnaligned<uint64_t>(bytes + i % 2 * 8) >> i / 2 * 4 & kEachByte * 15;
  return codes;
}

// The 32 bits of 4 bytes.
Group Bits(const uint8_t* bytes) {
  Group codes;
  for (int i = 0; i < 4; ++i) {
    codes[i] = ((bytes[i] * kEachByte & 0x8040201008040201) + kEachByte * 0x7f) >> 7 & kEachByte;
  }
  return codes;
}

Group AboveNibbles(Group high, const Group& nibbles) {
  for (int i = 0; i < 4; ++i) high[i] = high[i] << 4 | nibbles[i];
  return high;
}

uint16_t Half(const uint8_t* bytes) { return LoadUnaligned<uint16_t>(bytes); }

// Each type below gives the codes of a stored block's `group`, and puts its scale at `place` among `words`.

// Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and IQ4_NL: an fp16 scale, any fp16 bias, any fifth bits, then the rest.
template <kernels::Codes kCodes, kernels::Scaling kScaling>
struct Simple {
  static constexpr WeightFormat kFormat = {kCodes, kScaling};
  static constexpr int kHead = kScaling == kHalfMin32 ? 4 : 2;
  static constexpr int kColumns = kGroup, kBytes = kHead + kGroup * kFormat.bits() / 8;

  static Group Codes(const uint8_t* block, int) {
    if (kCodes == kInt5) return AboveNibbles(Bits(block + kHead), Nibbles(block + kHead + 4));
    if (kCodes != kInt8) return Nibbles(block + kHead);
    Group codes = Fields(block + kHead, 0, 8);
    for (uint64_t& eight : codes) eight ^= kEachByte * 0x80;  // they are signed
    return codes;
  }
  static void Scale(const uint8_t* block, int, uint32_t* words, int place) {
    SetHalf(words, place, Half(block));
    if (kScaling == kHalfMin32) SetHalf(words, 4 + place, Half(block + 2));
  }
};

// Q4_K and Q5_K: fp16 units of scales and of minima, sixteen 6-bit multiples in 12 bytes, any fifth bits,
// then the nibbles, with two groups to a run of bytes.
template <kernels::Codes kCodes>
struct WithMinima {
  static constexpr WeightFormat kFormat = {kCodes, kNestedMin32};
  static constexpr int kColumns = 256, kBytes = 16 + kColumns * kFormat.bits() / 8;

  static Group Codes(const uint8_t* block, int group) {
    const Group nibbles = Fields(block + kBytes - 128 + group / 2 * 32, group % 2 * 4, 4);
    return kCodes == kInt5 ? AboveNibbles(Fields(block + 16, group, 1), nibbles) : nibbles;
  }
  static void Scale(const uint8_t* block, int group, uint32_t* words, int place) {
    SetHalf(words, 0, Half(block));
    SetHalf(words, 1, Half(block + 2) ^ 0x8000);  // minima are subtracted
    // The last four groups have their low bits in bytes 8 to 11, and the rest atop the first four's.
    const uint8_t* multiples = block + 4 + group % 4;
    for (const int which : {0, 1}) {
      const int first = multiples[4 * which];
      SetByte(words, 4 + 4 * which + place,
              group < 4 ? first & 63 : (multiples[8] >> 4 * which & 15) | first >> 6 << 4);
    }
  }
};

// 128 bytes of nibbles, 64 of upper bits, a signed multiple for each 16 columns, and their fp16 unit.
struct Q6K {
  static constexpr WeightFormat kFormat = {kInt6, kNested16};
  static constexpr int kColumns = 256, kBytes = 210;

  static Group Codes(const uint8_t* block, int group) {
    const int half = group / 4, quarter = group % 4;
    return AboveNibbles(Fields(block + 128 + half * 32, quarter * 2, 2),
                        Fields(block + half * 64 + quarter % 2 * 32, quarter / 2 * 4, 4));
  }
  static void Scale(const uint8_t* block, int group, uint32_t* words, int place) {
    SetHalf(words, 0, Half(block + 208));
    SetHalf(words, 2 + place, Half(block + 192 + 2 * group));  // two multiples at once
  }
};

// An fp16 unit, the upper two and the lower four bits of eight multiples that count from -32, then the
// nibbles.
struct Iq4Xs {
  static constexpr WeightFormat kFormat = {kTable4, kNested32};
  static constexpr int kColumns = 256, kBytes = 136;

  static Group Codes(const uint8_t* block, int group) { return Nibbles(block + 8 + group * 16); }
  static void Scale(const uint8_t* block, int group, uint32_t* words, int place) {
    SetHalf(words, 0, Half(block));
    const int upper = Half(block + 2) >> 2 * group & 3, lower = block[4 + group / 2] >> group % 2 * 4 & 15;
    SetByte(words, 4 + place, (upper << 4 | lower) - 32);
  }
};

template <class Type>
class BlockEncoding final : public CodedEncoding {
 public:
  // Our block would otherwise span two stored ones, which have units of their own.
  WeightFormat Format(Span columns) const override {
    return Type::kColumns == kGroup || columns.first % kScaleBlock == 0 ? Type::kFormat
                                                                        : kernels::kBf16Format;
  }

  absl::Status ReadCodes(const Region& region, const CodedRows& out) const override {
    const int64_t first = region.columns.first / Type::kColumns;
    const int64_t end = kernels::DivideUp(region.columns.end(), Type::kColumns);
    ABSL_ASSIGN_OR_RETURN(
        const kernels::Matrix<const uint8_t> stored,
        region.window.Read(region.tensor, region.tensor.columns() / Type::kColumns * Type::kBytes,
                           region.rows, {first * Type::kBytes, (end - first) * Type::kBytes}));
    const size_t skipped = region.columns.first % Type::kColumns, columns = region.columns.count;
    for (int row = 0; row < stored.rows; ++row) {
      for (size_t done = 0; done < columns; done += kScaleBlock) {
        const uint8_t* block = stored[row] + (skipped + done) / Type::kColumns * Type::kBytes;
        uint8_t* codes = out.codes[row] + done;
        uint32_t* words = out.scales[row] + done / kScaleBlock * Type::kFormat.scale_words();
        const int groups = std::min<size_t>(columns - done, kScaleBlock) / kGroup;
        if ((skipped + done) % Type::kColumns == 0) {
          ReadBlock<0>(block, groups, codes, words);
        } else {
          ReadBlock<kPlaces>(block, groups, codes, words);
        }
      }
    }
    return absl::OkStatus();
  }

 private:
  static constexpr int kPlaces = kScaleBlock / kGroup, kStoredGroups = Type::kColumns / kGroup;

  // One of ours. Unrolled, it has only constant shifts.
  template <int kFirstGroup>
  [[gnu::flatten]] static void ReadBlock(const uint8_t* __restrict stored, int groups,
                                         uint8_t* __restrict codes, uint32_t* __restrict words) {
    uint32_t own[Type::kFormat.scale_words()] = {};
#pragma GCC unroll 4
    for (int place = 0; place < kPlaces; ++place) {
      if (place >= groups) break;
      const uint8_t* block = stored + (kFirstGroup + place) / kStoredGroups * Type::kBytes;
      const int group = (kFirstGroup + place) % kStoredGroups;
      std::memcpy(codes + place * kGroup, Type::Codes(block, group).data(), kGroup);
      Type::Scale(block, group, own, place);
    }
    std::memcpy(words, own, sizeof(own));
  }
};

template <class Type>
GgmlType Blocks(const char* name) {
  return {name, std::make_shared<const BlockEncoding<Type>>(), Type::kColumns, Type::kBytes};
}

const std::map<uint32_t, GgmlType>& Readable() {
  static const std::map<uint32_t, GgmlType> kTypes = {
      {0, {"F32", F32Encoding(), 1, 4}},
      {1, {"F16", F16Encoding(), 1, 2}},
      {2, Blocks<Simple<kInt4, kHalf32>>("Q4_0")},
      {3, Blocks<Simple<kInt4, kHalfMin32>>("Q4_1")},
      {6, Blocks<Simple<kInt5, kHalf32>>("Q5_0")},
      {7, Blocks<Simple<kInt5, kHalfMin32>>("Q5_1")},
      {8, Blocks<Simple<kInt8, kHalf32>>("Q8_0")},
      {12, Blocks<WithMinima<kInt4>>("Q4_K")},
      {13, Blocks<WithMinima<kInt5>>("Q5_K")},
      {14, Blocks<Q6K>("Q6_K")},
      {20, Blocks<Simple<kTable4, kHalf32>>("IQ4_NL")},
      {23, Blocks<Iq4Xs>("IQ4_XS")},
      {30, {"BF16", Bf16Encoding(), 1, 2}},
  };
  return kTypes;
}

constexpr std::pair<uint32_t, const char*> kOthers[] = {
    {9, "Q8_1"},     {10, "Q2_K"},  {11, "Q3_K"},  {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"},
    {18, "IQ3_XXS"}, {19, "IQ1_S"}, {21, "IQ3_S"}, {22, "IQ2_S"}, {24, "I8"},      {25, "I16"},
    {26, "I32"},     {27, "I64"},   {28, "F64"},   {29, "IQ1_M"}, {34, "TQ1_0"},   {35, "TQ2_0"},
    {39, "MXFP4"},   {40, "NVFP4"}, {41, "Q1_0"}};

}  // namespace

GgmlType FindGgmlType(uint32_t id) {
  if (const auto found = Readable().find(id); found != Readable().end()) return found->second;
  const auto* other = std::ranges::find(kOthers, id, [](const auto& entry) { return entry.first; });
  return {other == std::end(kOthers) ? absl::StrCat(id) : other->second};
}

std::string ReadableGgmlTypes() {
  return absl::StrJoin(Readable(), ", ",
                       [](std::string* out, const auto& entry) { *out += entry.second.name; });
}

}  // namespace mekong::checkpoint
