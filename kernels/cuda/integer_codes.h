// How integer weights are packed, and how a lane turns them into bf16, each rounded once from its exact
// value.
//
// A step of a strip has 32 pieces: piece 4g + j is columns 16j to 16j + 15 of rows g and g + 8. A piece has
// four quarters, and quarter q is columns 2q, 2q + 1, 2q + 8 and 2q + 9 of both rows, which is one lane's
// part of a tensor core's operand. With mma.sync a lane takes a whole piece, and with wgmma a quarter of
// four.
//
// Codes of 8 bits lie in two planes of 512 bytes, one for each row, with a word for each quarter. Narrower
// ones have one such plane for their low four bits, and then a plane of 128 bytes for each further bit.
//
// A weight costs two and a half instructions: dp4a picks its byte, whose bits are read as a subnormal float
// and meet the scale in one fused multiply-add, and a pair is rounded. The result is 2^48 times too small, so
// that the scale need not overflow, and sums are mended at the end.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/packed_weight.h"
#include "kernels/cuda/warp.h"

namespace mekong::kernels::cuda {

inline constexpr int kPlaneBytes = 512, kBitPlaneBytes = 128;
inline constexpr float kIntegerGain = 0x1p48f;

template <Codes kCodes>
using CodesConstant = std::integral_constant<Codes, kCodes>;

// Calls visit(CodesConstant).
template <class Visit>
MEKONG_HOST_DEVICE auto VisitIntegerCodes(Codes codes, Visit visit) {
  if (codes == Codes::kInt4) return visit(CodesConstant<Codes::kInt4>());
  if (codes == Codes::kTable4) return visit(CodesConstant<Codes::kTable4>());
  if (codes == Codes::kInt5) return visit(CodesConstant<Codes::kInt5>());
  if (codes == Codes::kInt6) return visit(CodesConstant<Codes::kInt6>());
  return visit(CodesConstant<Codes::kInt8>());
}

MEKONG_HOST_DEVICE constexpr int BitPlanes(Codes codes) {
  return codes == Codes::kInt5 ? 1 : codes == Codes::kInt6 ? 2 : 0;
}

// In a plane of 512 bytes. The pieces of each row are shuffled so that ldmatrix meets no bank twice.
__device__ inline int PieceOffset(int piece) { return 16 * (piece ^ piece / 8); }

__device__ inline uint32_t Word(uint4 words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// ---- Codes ----

// Writes one row of a piece. `half` is 0 for row g and 1 for row g + 8, which touch different bytes.
__device__ inline void PackCodes(Codes codes, uint4 bytes, std::byte* step, int piece, int half) {
  const int planes = BitPlanes(codes);
  uint32_t high = 0;  // 16 bits from each of the quarters' two pairs
#pragma unroll
  for (int q = 0; q < 4; ++q) {
    const uint32_t four = __byte_perm(Word(bytes, q / 2), Word(bytes, 2 + q / 2), q % 2 ? 0x7632 : 0x5410);
    std::byte* word = step + PieceOffset(piece) + 4 * q;
    if (codes == Codes::kInt8) {
      Store(word + half * kPlaneBytes, four);
    } else {
      Store<uint16_t>(word + 2 * half, __byte_perm((four & 0x000f000f) | (four >> 4 & 0x00f000f0), 0, 0x20));
      high |= (four >> 4 & 0x00030003) << 2 * q * planes | (four >> 12 & 0x00030003) << (2 * q + 1) * planes;
    }
  }
  for (int plane = 0; plane < planes; ++plane) {
    Store<uint16_t>(step + kPlaneBytes + plane * kBitPlaneBytes + 4 * piece + 2 * half,
                    __byte_perm(high >> 8 * plane, 0, 0x20));
  }
}

// Quarter q's further bits lie in one plane, from one bit of each byte on.
MEKONG_HOST_DEVICE constexpr int BitPlaneOf(Codes codes, int q) { return 2 * q * BitPlanes(codes) / 8; }
MEKONG_HOST_DEVICE constexpr int FirstBitOf(Codes codes, int q) { return 2 * q * BitPlanes(codes) % 8; }

// A weight, over kIntegerGain, is slope * (level * 2^-149) + offset.
struct Line {
  float slope, offset;
};

// The levels of the four codes in the low 16 bits.
__device__ inline uint32_t LookUpLevels(uint32_t low_three_bits, uint32_t choices) {
  return Permute(Permute(kLowTableLevels & ~0u, kLowTableLevels >> 32, low_three_bits),
                 Permute(kHighTableLevels & ~0u, kHighTableLevels >> 32, low_three_bits), choices);
}

// One quarter as Mma's `a`. `more` is its word of the second plane, or its further bits, moved down to bit 0.
template <Codes kCodes>
__device__ void DecodeQuarter(uint32_t word, uint32_t more, const Line (&rows)[2], uint32_t (&a)[4]) {
  constexpr bool kByRow = kCodes == Codes::kInt8 || kCodes == Codes::kTable4;
  uint32_t levels[2] = {word, more};  // of each row, or else of the even and the odd columns
  if constexpr (kCodes == Codes::kTable4) {
    const uint32_t low = word & 0x77777777, choices = (word >> 1 & 0x44444444) | 0x32103210;
    levels[0] = LookUpLevels(low, choices);
    levels[1] = LookUpLevels(low >> 16, choices >> 16);
  } else if constexpr (kCodes == Codes::kInt4) {
    levels[0] = word & 0x0f0f0f0f;
    levels[1] = word & 0xf0f0f0f0;  // 16 times too large, which the slope mends
  } else if constexpr (kCodes != Codes::kInt8) {
    constexpr uint32_t kMask = kCodes == Codes::kInt5 ? 0x10101010 : 0x30303030;
    levels[0] = (word & 0x0f0f0f0f) | (more << 4 & kMask);
    levels[1] = (word >> 4 & 0x0f0f0f0f) | (more << (4 - BitPlanes(kCodes)) & kMask);
  }
  const auto weight = [&](int half, int i) {
    const int n = 4 * half + i, from = kByRow ? half : n % 2, byte = kByRow ? i : n / 2;
    const float slope = kCodes == Codes::kInt4 && from == 1 ? rows[half].slope / 16 : rows[half].slope;
    return fmaf(__uint_as_float(DotBytes(levels[from], 1 << 8 * byte)), slope, rows[half].offset);
  };
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = PackBf16(weight(i % 2, i / 2 * 2), weight(i % 2, i / 2 * 2 + 1));
}

// ---- Scales. Their words are shuffled so that a piece needs only two of each row for a whole block ----

// Word `i` of a row's block, as it is kept.
__device__ inline uint32_t PackScaleWord(Scaling scaling, const uint32_t* words, int i) {
  const uint32_t halves = i % 2 ? 0x7632 : 0x5410;
  if (scaling == Scaling::kHalf32 || scaling == Scaling::kBfloat32) {
    return __byte_perm(words[0], words[1], halves);  // groups i and i + 2
  }
  if (scaling == Scaling::kHalfMin32) return __byte_perm(words[i / 2], words[2 + i / 2], halves);  // group i
  if (i > 0 && scaling == Scaling::kNested16)
    return __byte_perm(words[1], words[2], i == 1 ? 0x5410 : 0x7632);
  if (i > 0 && scaling == Scaling::kNestedMin32) {
    return __byte_perm(words[1], words[2], i == 1 ? 0x6240 : 0x7351);
  }
  return words[i];
}

// A piece's words of a block. Each pair is of rows g and g + 8.
struct ScaleWords {
  uint2 first, second;
};

// Finds and reads the scales of one piece of every step.
class ScaleReader {
 public:
  __device__ ScaleReader(Scaling scaling, int piece) : scaling_(scaling) {
    const int group = piece % 4 / 2;
    const bool four = scaling == Scaling::kZeroPoint32 || scaling == Scaling::kHalfMin32;
    const bool two = scaling == Scaling::kHalf32 || scaling == Scaling::kBfloat32;
    const bool three = scaling == Scaling::kNested16 || scaling == Scaling::kNestedMin32;
    const int first = four || two ? group : 0;
    const int second = four ? 2 + group : three ? 1 + group : scaling == Scaling::kNested32 ? 1 : first;
    first_ = piece / 4 * 4 + first;
    second_ = piece / 4 * 4 + second;
    shift_ = 8 * (scaling == Scaling::kNested16 ? piece % 2 : group);
  }

  __device__ ScaleWords Read(const uint32_t* block) const {
    const auto pair = [&](int place) { return Load<uint2>(block + place % 4 * kStripRows + place / 4 * 2); };
    return {pair(first_), pair(second_)};
  }

  // A warp can also keep a block's words in two registers: each lane loads the pair at this offset, and gets
  // the ones it needs from the others.
  __device__ static int OwnPair(int block_words) {
    return min(Lane() % 4, block_words - 1) * kStripRows + Lane() / 4 * 2;
  }
  __device__ ScaleWords Gather(uint2 own) const {
    return {{Shuffle(own.x, first_), Shuffle(own.y, first_)},
            {Shuffle(own.x, second_), Shuffle(own.y, second_)}};
  }

  // `lines` is [the block's two steps][rows g and g + 8].
  template <Codes kCodes>
  __device__ void Decode(const ScaleWords& words, Line (&lines)[2][2]) const {
    constexpr float kToSlope = 0x1p149 / kIntegerGain, kToOffset = 1 / kIntegerGain;
    const auto for_each = [&](auto line) {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        lines[step][0] = line(words.first.x, words.second.x, step);
        lines[step][1] = line(words.first.y, words.second.y, step);
      }
    };
    const auto byte = [](uint32_t word, int i) -> float { return static_cast<int8_t>(word >> 8 * i); };
    constexpr float kMiddle = MiddleLevel(kCodes);
    const auto centred = [](float scale) { return Line{scale * kToSlope, scale * (-kMiddle * kToOffset)}; };

    if (Is<kCodes, Scaling::kNestedMin32>()) {
      for_each([&](uint32_t first, uint32_t second, int step) {
        const float2 units = UnpackF16(first);
        return Line{units.x * kToSlope * byte(second, 2 * step),
                    units.y * kToOffset * byte(second, 2 * step + 1)};
      });
    } else if (Is<kCodes, Scaling::kZeroPoint128>() || Is<kCodes, Scaling::kZeroPoint32>()) {
      for_each([&](uint32_t first, uint32_t second, int step) {
        const uint32_t word = step ? second : first;
        const float slope = __uint_as_float(word & ~0xffu) * kToSlope;
        return Line{slope, -slope * __uint_as_float(word & 0xff)};
      });
    } else if (Is<kCodes, Scaling::kHalfMin32>()) {
      for_each([&](uint32_t first, uint32_t second, int step) {
        const float2 pair = UnpackF16(step ? second : first);
        return Line{pair.x * kToSlope, pair.y * kToOffset};
      });
    } else if (Is<kCodes, Scaling::kBfloat32>()) {
      for_each([&](uint32_t first, uint32_t /*second*/, int step) {
        return centred(step ? UnpackBf16(first).y : UnpackBf16(first).x);
      });
    } else if (kCodes == Codes::kInt6 || Is<kCodes, Scaling::kNested32>()) {
      for_each([&](uint32_t first, uint32_t second, int step) {
        return centred(UnpackF16(first).x * byte(second >> shift_, 2 * step));
      });
    } else {
      for_each([&](uint32_t first, uint32_t /*second*/, int step) {
        return centred(step ? UnpackF16(first).y : UnpackF16(first).x);
      });
    }
  }

 private:
  template <Codes kCodes, Scaling kScaling>
  static constexpr bool kPaired = [] {
    bool found = false;
    for (const WeightFormat format : kIntegerFormats) found |= format == WeightFormat{kCodes, kScaling};
    return found;
  }();

  template <Codes kCodes, Scaling kScaling>
  __device__ bool Is() const {
    return kPaired<kCodes, kScaling> && scaling_ == kScaling;
  }

  Scaling scaling_;
  int first_, second_;  // 4g + the word
  int shift_;
};

}  // namespace mekong::kernels::cuda
