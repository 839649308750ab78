// A head's matrix is stored in strips of values, [strip, key, value]. Strips are independent of each other,
// and one fits the first-level cache. The state is fp32 throughout.
#include "kernels/gated_delta.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>
#include <span>

#include "kernels/cpu/run.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gated_delta.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int kSize = kGdnHeadSize;
constexpr int kStripVectors = HWY_REGISTERS / 8;
constexpr int kStripWidth = kStripVectors * kLanes;
// The matrix form's products with the state cost the same for any chunk, and the rest grows with the chunk.
constexpr int kChunk = 16;
constexpr int kTileRows = 4;
constexpr int kPieces = kSize * sizeof(Bf16) / 64;  // cache lines of one head's q, k, v, z or output
static_assert(kPageTokens % kChunk == 0 && kChunk % kTileRows == 0);

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define FOR_VECTORS(i) HWY_UNROLL(4) for (int i = 0; i < kStripVectors; ++i)
#define FOR_TILE_ROWS(i) HWY_UNROLL(4) for (int i = 0; i < kTileRows; ++i)
// NOLINTEND(bugprone-macro-parentheses)

using StripRow = Floats[kStripVectors];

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

  const int32_t* pages() const { return op_.cache.state_pages[segment_.slot]; }
  float* Matrix(const int32_t* pages) const { return op_.cache.GdnMatrix(pages, cache_head()); }

  void Read(int first, int count, Tokens& tokens) const {
    Input window[kConvTaps - 1 + kChunk];
    for (int i = 0; i < kConvTaps - 1 + count; ++i) window[i] = At(first - (kConvTaps - 1) + i);
    Convolve(window, count, 0, tokens.q);
    Convolve(window, count, 1, tokens.k);
    Convolve(window, count, 2, tokens.v);

    const float rate = std::exp(op_.a_log[head_]);
    for (int i = 0; i < count; ++i) {
      const auto inverse_length = [](const float* x)
                                      HWY_ATTR { return 1 / std::sqrt(Dot(x, x, kSize) + 1e-6f); };
      Scale(tokens.q[i], kSize, inverse_length(tokens.q[i]) / std::sqrt(float{kSize}), tokens.q[i]);
      Scale(tokens.k[i], kSize, inverse_length(tokens.k[i]), tokens.k[i]);
      const Input& input = window[kConvTaps - 1 + i];
      const float a = ToFloat(input.a) + op_.dt_bias[head_];
      tokens.decay[i] = std::exp(-rate * (a > 20 ? a : std::log1p(std::exp(a))));
      tokens.beta[i] = 1 / (1 + std::exp(-ToFloat(input.b)));
    }
    tokens.count = count;
  }

  // Skips the tokens that were only redone from the ring.
  void Write(int first, Tokens& tokens) const {
    for (int i = std::max(segment_.position - first, 0); i < tokens.count; ++i) {
      const int row = Row(first + i);
      const Bf16* z = op_.in[row] + channels_ + head_ * kSize;
      Bf16* out = op_.out[row] + head_ * kSize;
      float* o = tokens.o[i];
      RmsNorm(o, kSize, op_.norm, op_.epsilon, o);
      for (int d = 0; d < kSize; d += kLanes) Put(Get(o + d) * Silu(Get(z + d)), out + d);
    }
  }

  // Rows lie too far apart for the processor to foresee.
  void Prefetch(int position, int piece) const {
    if (position >= segment_.position + segment_.rows) return;
    const Bf16* row = op_.in[Row(position)] + piece * kSize / kPieces;
    for (const int column : {columns_[0], columns_[1], columns_[2], channels_ + head_ * kSize}) {
      __builtin_prefetch(row + column);
    }
    if (piece == 0) __builtin_prefetch(row + b_column_);
    __builtin_prefetch(op_.out[Row(position)] + head_ * kSize + piece * kSize / kPieces);
  }

  // Copies the rows that a state before `position` needs, up to `end`, into its ring.
  void KeepInputs(const int32_t* pages, int position, int end) const {
    GdnInput* ring = op_.cache.GdnRing(pages, cache_head());
    for (int i = std::max(position - (kConvTaps - 1), segment_.position); i < end; ++i) {
      const Input input = At(i);
      GdnInput& kept = ring[i % kRingTokens];
      std::copy_n(input.qkv[0], kSize, kept.q);
      std::copy_n(input.qkv[1], kSize, kept.k);
      std::copy_n(input.qkv[2], kSize, kept.v);
      kept.b = input.b;
      kept.a = input.a;
    }
  }

 private:
  struct Input {
    const Bf16* qkv[3];
    Bf16 b, a;
  };

  int cache_head() const { return op_.layer * op_.heads.heads + head_; }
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

  const GatedDelta& op_;
  const Segment& segment_;
  int head_;
  const GdnInput* ring_;
  int columns_[3];  // of q, k and v
  int channels_;    // of the convolution
  int b_column_;
};

HWY_INLINE void AddScaled(float factor, const float* row, StripRow& sum) {
  FOR_VECTORS(i) sum[i] = hn::MulAdd(Splat(factor), Get(row + i * kLanes), sum[i]);
}

HWY_INLINE void GetScaled(float factor, const float* row, StripRow& to) {
  FOR_VECTORS(i) to[i] = Splat(factor) * Get(row + i * kLanes);
}

HWY_INLINE void PutRow(const StripRow& row, float* to) { FOR_VECTORS(i) Put(row[i], to + i * kLanes); }

// Runs the recurrence over one strip. The updates of the first `kept` tokens are made in place; later ones
// leave `strip` alone and go to `spare`. `kept` is negative if earlier tokens have gone there already.
void Recur(Tokens& tokens, int column, int kept, float* strip, float* spare) {
  const float* from = kept < 0 ? spare : strip;
  StripRow recalled;
  FOR_VECTORS(i) recalled[i] = Splat(0);
  for (int key = 0; key < kSize; ++key) AddScaled(tokens.k[0][key], from + key * kStripWidth, recalled);

  for (int t = 0; t < tokens.count; ++t) {
    float* to = t < kept ? strip : spare;
    const Floats decay = Splat(tokens.decay[t]);
    const float* next_key = tokens.k[std::min(t + 1, tokens.count - 1)];
    StripRow delta, out;
    FOR_VECTORS(i) {
      delta[i] =
          Splat(tokens.beta[t]) * hn::NegMulAdd(decay, recalled[i], Get(tokens.v[t] + column + i * kLanes));
      recalled[i] = out[i] = Splat(0);
    }
    for (int key = 0; key < kSize; ++key) {
      const Floats k = Splat(tokens.k[t][key]), q = Splat(tokens.q[t][key]), next = Splat(next_key[key]);
      FOR_VECTORS(i) {
        const int index = key * kStripWidth + i * kLanes;
        // The next strip, or the next head's first, into the second-level cache.
        if (i * kLanes % 16 == 0) __builtin_prefetch(strip + kSize * kStripWidth + index, 0, 2);
        const Floats value = hn::MulAdd(k, delta[i], decay * Get(from + index));
        Put(value, to + index);
        out[i] = hn::MulAdd(q, value, out[i]);
        recalled[i] = hn::MulAdd(next, value, recalled[i]);
      }
    }
    PutRow(out, tokens.o[t] + column);
    from = to;
  }
}

constexpr int kKeyWords = kSize / kPerWord, kChunkWords = kChunk / kPerWord;

// Words that each hold one lane of consecutive rows.
HWY_INLINE Floats AcrossRows(Floats first, [[maybe_unused]] Floats last) {
#if HWY_NATIVE_DOT_BF16
  constexpr hn::ScalableTag<hwy::bfloat16_t> kBf16;
  constexpr hn::ScalableTag<uint16_t> kU16;
  const auto both = hn::BitCast(kU16, hn::OrderedDemote2To(kBf16, first, last));
  return hn::BitCast(kF32, hn::InterleaveWholeLower(kU16, both, hn::ConcatUpperUpper(kU16, both, both)));
#else
  return first;
#endif
}

template <int kWidth>
HWY_INLINE void PackAcrossRows(const float (*from)[kWidth], int words, float (*to)[kWidth]) {
  for (int word = 0; word < words; ++word, from += kPerWord) {
    for (int i = 0; i < kWidth; i += kLanes)
      Put(AcrossRows(Get(from[0] + i), Get(from[kPerWord - 1] + i)), to[word] + i);
  }
}

// to = left * right, for the keys and then the queries of a chunk.
template <int kWidth>
HWY_NOINLINE void Multiply(const float (*left)[kKeyWords], const float (*right)[kWidth],
                           float (*to)[kWidth]) {
  constexpr int kVectors = kWidth / kLanes, kRows = kTileRows * kStripVectors / kVectors;
  for (int first = 0; first < 2 * kChunk; first += kRows) {
    Floats sums[kRows * kVectors];
    HWY_UNROLL(16) for (Floats& sum : sums) sum = Splat(0);
    for (int word = 0; word < kKeyWords; ++word) {
      HWY_UNROLL(16) for (int i = 0; i < kRows * kVectors; ++i) {
        sums[i] = MulAddWords(Splat(left[first + i / kVectors][word]),
                              Get(right[word] + i % kVectors * kLanes), sums[i]);
      }
    }
    HWY_UNROLL(16)
    for (int i = 0; i < kRows * kVectors; ++i) Put(sums[i], to[first + i / kVectors] + i % kVectors * kLanes);
  }
}

// Takes a head's tokens a chunk at a time in matrix form, so that the state is written once a chunk. D(i, j)
// stands for the decay after token j, up to and including token i.
class alignas(64) Chunker {
 public:
  explicit Chunker(float* matrix) : strips_(reinterpret_cast<float (*)[kSize][kStripWidth]>(matrix)) {
    for (int strip = 0; strip < kStrips; ++strip)
      PackAcrossRows(strips_[strip], kKeyWords, state_words_[strip]);
  }

  // `meanwhile` is called once for each piece of each token, at an even pace.
  template <class Meanwhile>
  void Advance(Tokens& tokens, Meanwhile meanwhile) {
    Pad(tokens);
    Mix(tokens);
    for (int strip = 0; strip < kStrips; ++strip) {
      Multiply(key_query_words_, state_words_[strip], recalled_);
      Solve(tokens, strip * kStripWidth);
      for (int key = 0; key < kSize; key += kTileRows) {
        constexpr int kKeysPerCall = kStrips * kSize / (kChunk * kPieces);
        if (key % kKeysPerCall == 0) meanwhile((strip * kSize + key) / kKeysPerCall);
        Update(strip, key);
      }
    }
  }

 private:
  static constexpr int kStrips = kSize / kStripWidth;

  // With tokens that change nothing.
  static void Pad(Tokens& tokens) {
    for (int t = tokens.count; t < kChunk; ++t) {
      for (float* row : {tokens.q[t], tokens.k[t], tokens.v[t]}) std::fill_n(row, kSize, 0.0f);
      tokens.beta[t] = 0;
      tokens.decay[t] = 1;
    }
  }

  void Mix(const Tokens& tokens) {
    Convert(tokens.k[0], kChunk * kSize, reinterpret_cast<Factor*>(key_query_words_[0]));
    Convert(tokens.q[0], kChunk * kSize, reinterpret_cast<Factor*>(key_query_words_[kChunk]));
    PackAcrossRows(tokens.k, kChunkWords, keys_across_tokens_);
    alignas(64) float transposed[kKeyWords][kChunk];
    for (int word = 0; word < kKeyWords; ++word) {
      HWY_UNROLL(16)
      for (int t = 0; t < kChunk; ++t) hwy::CopySameSize(&key_query_words_[t][word], &transposed[word][t]);
    }
    Multiply(key_query_words_, transposed, mixing_);

    // Denormal numbers are slow, and decays below this would not show in any sum.
    constexpr float kNegligible = 1e-18f;
    for (int j = 0; j < kChunk; j += kLanes) {
      const Floats index = hn::Iota(kF32, j);
      Floats decays = Splat(0);
      for (int i = j; i < kChunk; ++i) {
        decays *= Splat(tokens.decay[i]);
        decays = hn::IfThenElse(index == Splat(i), Splat(1),
                                hn::IfThenZeroElse(decays < Splat(kNegligible), decays));
        Put(Get(mixing_[i] + j) * decays * Splat(-tokens.beta[i]), mixing_[i] + j);
        Put(Get(mixing_[kChunk + i] + j) * decays, mixing_[kChunk + i] + j);
      }
      Put(decays, until_end_ + j);
    }
    for (int i = 0; i < kChunk; ++i) {
      const float decay = (i == 0 ? 1 : since_start_[i - 1]) * tokens.decay[i];
      since_start_[i] = decay < kNegligible ? 0 : decay;
    }
  }

  // Forward substitution gives each token's delta from those before it, and with them its output.
  void Solve(Tokens& tokens, int column) {
    float (*deltas)[kStripWidth] = recalled_;
    for (int t = 0; t < kChunk; ++t) {
      StripRow delta, out;
      GetScaled(tokens.beta[t], tokens.v[t] + column, delta);
      AddScaled(-tokens.beta[t] * since_start_[t], recalled_[t], delta);
      GetScaled(since_start_[t], recalled_[kChunk + t], out);
      for (int j = 0; j < t; ++j) {
        AddScaled(mixing_[t][j], deltas[j], delta);
        AddScaled(mixing_[kChunk + t][j], deltas[j], out);
      }
      PutRow(delta, deltas[t]);
      AddScaled(mixing_[kChunk + t][t], deltas[t], out);
      PutRow(out, tokens.o[t] + column);
    }
    for (int t = 0; t < kChunk; ++t) Scale(deltas[t], kStripWidth, until_end_[t], deltas[t]);
    PackAcrossRows(deltas, kChunkWords, delta_words_);
  }

  // Decays a tile of keys, and adds the chunk's deltas.
  HWY_INLINE void Update(int strip, int first) {
    StripRow sums[kTileRows];
    FOR_TILE_ROWS(key) GetScaled(since_start_[kChunk - 1], strips_[strip][first + key], sums[key]);
    for (int word = 0; word < kChunkWords; ++word) {
      FOR_TILE_ROWS(key) {
        const Floats factor = Splat(keys_across_tokens_[word][first + key]);
        FOR_VECTORS(i) sums[key][i] = MulAddWords(factor, Get(delta_words_[word] + i * kLanes), sums[key][i]);
      }
    }
    FOR_TILE_ROWS(key) {
      PutRow(sums[key], strips_[strip][first + key]);
      if (key % kPerWord != 0) continue;
      float* words = state_words_[strip][(first + key) / kPerWord];
      FOR_VECTORS(i) Put(AcrossRows(sums[key][i], sums[key + kPerWord - 1][i]), words + i * kLanes);
    }
  }

  float state_words_[kStrips][kKeyWords][kStripWidth];
  float key_query_words_[2 * kChunk][kKeyWords];
  float keys_across_tokens_[kChunkWords][kSize];
  float delta_words_[kChunkWords][kStripWidth];
  float recalled_[2 * kChunk][kStripWidth];  // S^T k, then S^T q
  float mixing_[2 * kChunk][kChunk];         // -beta_i D(i, j) k_i.k_j, then D(i, j) q_i.k_j
  float since_start_[kChunk];                // D(i, -1)
  float until_end_[kChunk];                  // D(last, j)
  float (*strips_)[kSize][kStripWidth];
};

void Prefill(const Head& head, const Batch& batch, int index, float* matrix, Scratch& scratch) {
  const Segment& segment = batch.segments[index];
  const int end = segment.position + segment.rows;
  Tokens& tokens = *scratch.Take<Tokens>(1);
  Chunker& chunker = *new (scratch.Take<Chunker>(1)) Chunker(matrix);
  for (int first = segment.position; first < end; first += kChunk) {
    head.Read(first, std::min(kChunk, end - first), tokens);
    chunker.Advance(tokens,
                    [&](int i) HWY_ATTR { head.Prefetch(first + kChunk + i / kPieces, i % kPieces); });
    head.Write(first, tokens);

    for (const Snapshot& snapshot : std::span(batch.snapshots, batch.snapshot_count)) {
      if (snapshot.segment != index || snapshot.position != first + tokens.count) continue;
      std::memcpy(head.Matrix(snapshot.pages), matrix, kStateBlockBytes);
      head.KeepInputs(snapshot.pages, snapshot.position, snapshot.position);
    }
  }
}

void Decode(const Head& head, const Segment& segment, float* matrix, Scratch& scratch) {
  const int end = segment.position + segment.rows;
  Tokens& tokens = *scratch.Take<Tokens>(1);
  float* spare = scratch.Take<float>(kSize * kSize);
  for (int first = segment.state_position; first < end; first += kChunk) {
    head.Read(first, std::min(kChunk, end - first), tokens);
    for (int column = 0; column < kSize; column += kStripWidth) {
      Recur(tokens, column, segment.commit_position - first, matrix + column * kSize, spare + column * kSize);
    }
    head.Write(first, tokens);
  }
}

void RunHead(const GatedDelta& op, int index, int head_index, Scratch& scratch) {
  const Segment& segment = op.batch.segments[index];
  const Head head(op, segment, head_index);
  float* matrix = head.Matrix(head.pages());
  if (segment.state_position == 0) {
    if (segment.commit_position == 0) matrix = scratch.Take<float>(kSize * kSize);
    std::memset(matrix, 0, kStateBlockBytes);
  }
  if (op.batch.phase == Phase::kPrefill) {
    Prefill(head, op.batch, index, matrix, scratch);
  } else {
    Decode(head, segment, matrix, scratch);
  }
  head.KeepInputs(head.pages(), segment.commit_position, segment.position + segment.rows);
}

#undef FOR_VECTORS
#undef FOR_TILE_ROWS

}  // namespace
}  // namespace mekong::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::kernels::cpu {

HWY_EXPORT(RunHead);

void Run(const GatedDelta& op, Context& context) {
  const int heads = op.heads.heads;
  context.ParallelFor(int64_t{op.batch.sequences} * heads, [&](int task, Scratch& scratch) {
    HWY_DYNAMIC_DISPATCH(RunHead)(op, task / heads, task % heads, scratch);
  });
}

}  // namespace mekong::kernels::cpu
#endif
