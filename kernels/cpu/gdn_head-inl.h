// What Gated DeltaNet's prefill and decode share: a head's way in and out, and the layout of its state.
//
// A head's matrix is stored in strips of values, [strip, key, value]. Strips are independent of each other,
// and two fit the first-level cache. The state is fp32 throughout.
#if defined(MEKONG_KERNELS_CPU_GDN_HEAD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEKONG_KERNELS_CPU_GDN_HEAD_INL_H
#undef MEKONG_KERNELS_CPU_GDN_HEAD_INL_H
#else
#define MEKONG_KERNELS_CPU_GDN_HEAD_INL_H
#endif

#include <algorithm>
#include <cmath>
#include <cstring>

#include "hwy/contrib/math/math-inl.h"
#include "kernels/cpu/vectors-inl.h"
#include "kernels/gated_delta.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE::gdn {

inline constexpr int kSize = kGdnHeadSize;
inline constexpr int kStripVectors = 2;
inline constexpr int kStripWidth = kStripVectors * kLanes;
inline constexpr int kStrips = kSize / kStripWidth;
// The matrix form's products with the state cost the same for any chunk, and the rest grows with the chunk.
inline constexpr int kChunk = 16;
inline constexpr int kWindow = kConvTaps - 1;  // earlier tokens that the convolution reads

using Strip = float[kSize][kStripWidth];

// Up to kChunk tokens, after the convolution and the norms.
struct alignas(64) Tokens {
  float q[kChunk][kSize], k[kChunk][kSize], v[kChunk][kSize];
  float o[kChunk][kSize];
  float beta[kChunk], decay[kChunk];
  int count;
};

// One value head of one segment: where its inputs, outputs and state are.
class Head {
 public:
  Head(const GatedDelta& op, const Segment& segment, int head)
      : op_(op),
        segment_(segment),
        head_(head),
        ring_(op.cache.GdnRing(pages(), cache_head())),
        columns_{op.heads.SharedHead(head) * kSize,
                 (op.heads.shared_heads + op.heads.SharedHead(head)) * kSize,
                 (2 * op.heads.shared_heads + head) * kSize},
        channels_((2 * op.heads.shared_heads + op.heads.heads) * kSize),
        b_column_(channels_ + op.heads.heads * kSize + head) {}

  const Segment& segment() const { return segment_; }
  int end() const { return segment_.position + segment_.rows; }
  const int32_t* pages() const { return op_.cache.state_pages[segment_.slot]; }
  Strip* Matrix(const int32_t* pages) const {
    return reinterpret_cast<Strip*>(op_.cache.GdnMatrix(pages, cache_head()));
  }

  void Read(int first, int count, Tokens& tokens) const {
    HWY_ASSUME(count > 0);
    Input window[kWindow + kChunk];
    for (int i = 0; i < kWindow + count; ++i) window[i] = At(first - kWindow + i);
    tokens.count = count;
    ReadGates(window + kWindow, tokens);
    Convolve(window, count, 0, tokens.q);
    Convolve(window, count, 1, tokens.k);
    Convolve(window, count, 2, tokens.v);
    Normalize(tokens.q, count, 1 / std::sqrt(float{kSize}));
    Normalize(tokens.k, count, 1);
  }

  // Skips the tokens that were only redone from the ring.
  void Write(int first, const Tokens& tokens) const {
    const int skipped = std::max(segment_.position - first, 0);
    float factors[kChunk];
    for (int i = skipped; i < tokens.count; ++i) {
      factors[i] = 1 / std::sqrt(Dot(tokens.o[i], tokens.o[i], kSize) / kSize + op_.epsilon);
    }
    for (int i = skipped; i < tokens.count; ++i) {
      const int row = Row(first + i);
      const Bf16* z = op_.in[row] + z_column();
      Bf16* out = op_.out[row] + head_ * kSize;
      for (int d = 0; d < kSize; d += kLanes) {
        Put(Get(tokens.o[i] + d) * Splat(factors[i]) * Get(op_.norm + d) * Silu(Get(z + d)), out + d);
      }
    }
  }

  // Copies the rows that a state before `position` needs, up to `end`, into its ring.
  void KeepInputs(const int32_t* pages, int position, int end) const {
    GdnInput* ring = op_.cache.GdnRing(pages, cache_head());
    for (int i = std::max(position - kWindow, segment_.position); i < end; ++i) {
      const Input input = At(i);
      GdnInput& kept = ring[i % kRingTokens];
      std::copy_n(input.qkv[0], kSize, kept.q);
      std::copy_n(input.qkv[1], kSize, kept.k);
      std::copy_n(input.qkv[2], kSize, kept.v);
      kept.b = input.b;
      kept.a = input.a;
    }
  }

  // Cache lines of one head's q, k, v, z or output.
  static constexpr int kPieces = kSize * sizeof(Bf16) / kCacheLine;

  // Rows lie too far apart for the processor to foresee.
  void PrefetchRow(int position, int piece) const {
    if (position >= end()) return;
    const Bf16* row = op_.in[Row(position)] + piece * kSize / kPieces;
    for (const int column : {columns_[0], columns_[1], columns_[2], z_column()}) {
      __builtin_prefetch(row + column);
    }
    if (piece == 0) __builtin_prefetch(row + b_column_);
    __builtin_prefetch(op_.out[Row(position)] + head_ * kSize + piece * kSize / kPieces);
  }

  // Those of a few rows, and the ring's.
  HWY_INLINE void PrefetchInputs() const {
    const int last = std::min(end(), segment_.position + 1 + kMaxDrafts);
    for (int i = std::max(segment_.state_position - kWindow, 0); i < last; ++i) {
      PrefetchBytes(&ring_[i % kRingTokens], sizeof(GdnInput));
      for (int piece = 0; i >= segment_.position && piece < kPieces; ++piece) PrefetchRow(i, piece);
    }
  }

  HWY_INLINE void PrefetchTaps() const {
    for (int tap = 0; tap < kConvTaps; ++tap) {
      for (const int column : columns_)
        PrefetchBytes(op_.conv + tap * channels_ + column, kSize * sizeof(float));
    }
  }

 private:
  struct Input {
    const Bf16* qkv[3];
    Bf16 b, a;
  };

  int cache_head() const { return op_.layer * op_.heads.heads + head_; }
  int z_column() const { return channels_ + head_ * kSize; }
  int Row(int position) const { return segment_.first_row + position - segment_.position; }

  Input At(int position) const {
    if (position < segment_.position) {
      static constexpr GdnInput kZeros = {};
      const GdnInput& kept = position < 0 ? kZeros : ring_[position % kRingTokens];
      return {{kept.q, kept.k, kept.v}, kept.b, kept.a};
    }
    const Bf16* row = op_.in[Row(position)];
    return {{row + columns_[0], row + columns_[1], row + columns_[2]},
            row[b_column_],
            row[b_column_ + op_.heads.heads]};
  }

  // Decays compound over thousands of tokens, so they take the exact exponential.
  void ReadGates(const Input* inputs, Tokens& tokens) const {
    constexpr float kSoftplusIsLinear = 20;
    Bf16 as[kChunk] = {}, bs[kChunk] = {};
    for (int i = 0; i < tokens.count; ++i) as[i] = inputs[i].a, bs[i] = inputs[i].b;
    const Floats rate = hn::Exp(kF32, Splat(op_.a_log[head_]));
    for (int i = 0; i < tokens.count; i += kLanes) {
      const Floats a = Get(as + i) + Splat(op_.dt_bias[head_]);
      const Floats softplus =
          hn::IfThenElse(a > Splat(kSoftplusIsLinear), a, hn::Log1p(kF32, hn::Exp(kF32, a)));
      Put(hn::Exp(kF32, hn::Neg(rate * softplus)), tokens.decay + i);
      Put(Gated(Splat(1), Get(bs + i)), tokens.beta + i);
    }
  }

  void Convolve(const Input* window, int count, int part, float (*to)[kSize]) const {
    static_assert(kConvTaps == 4);
    for (int d = 0; d < kSize; d += kLanes) {
      const float* taps = op_.conv + columns_[part] + d;
      const Floats w0 = Get(taps), w1 = Get(taps + channels_), w2 = Get(taps + 2 * channels_),
                   w3 = Get(taps + 3 * channels_);
      Floats x0 = Get(window[0].qkv[part] + d), x1 = Get(window[1].qkv[part] + d),
             x2 = Get(window[2].qkv[part] + d);
      for (int i = 0; i < count; ++i) {
        const Floats x3 = Get(window[i + 3].qkv[part] + d);
        Put(Silu(hn::MulAdd(w3, x3, hn::MulAdd(w2, x2, hn::MulAdd(w1, x1, w0 * x0)))), to[i] + d);
        x0 = x1;
        x1 = x2;
        x2 = x3;
      }
    }
  }

  // Factors come first, so that the rows' sums and roots overlap.
  static void Normalize(float (*rows)[kSize], int count, float length) {
    float factors[kChunk];
    for (int i = 0; i < count; ++i) factors[i] = length / std::sqrt(Dot(rows[i], rows[i], kSize) + 1e-6f);
    for (int i = 0; i < count; ++i) Scale(rows[i], kSize, factors[i], rows[i]);
  }

  const GatedDelta& op_;
  const Segment& segment_;
  int head_;
  const GdnInput* ring_;
  int columns_[3];  // of q, k and v
  int channels_;    // of the convolution
  int b_column_;
};

}  // namespace mekong::kernels::cpu::HWY_NAMESPACE::gdn
HWY_AFTER_NAMESPACE();

#endif
