// Gated DeltaNet over a prompt, in matrix form.
#include <algorithm>
#include <cstring>
#include <new>
#include <span>

#include "kernels/cpu/run.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gdn_prefill.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "kernels/cpu/gdn_head-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE::gdn {
namespace {

// Products take a band of one or two strips at a time.
constexpr int kBandVectors = HWY_REGISTERS / 8;
constexpr int kBandWidth = kBandVectors * kLanes;
constexpr int kBands = kSize / kBandWidth;
constexpr int kTileRows = 4;
static_assert(kPageTokens % kChunk == 0 && kChunk % kTileRows == 0);

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define FOR_VECTORS(i) HWY_UNROLL(4) for (int i = 0; i < kBandVectors; ++i)
#define FOR_TILE_ROWS(i) HWY_UNROLL(4) for (int i = 0; i < kTileRows; ++i)
// NOLINTEND(bugprone-macro-parentheses)

using BandRow = Floats[kBandVectors];

HWY_INLINE void AddScaled(float factor, const float* row, BandRow& sum) {
  FOR_VECTORS(i) sum[i] = hn::MulAdd(Splat(factor), Get(row + i * kLanes), sum[i]);
}

HWY_INLINE void GetScaled(float factor, const float* row, BandRow& to) {
  FOR_VECTORS(i) to[i] = Splat(factor) * Get(row + i * kLanes);
}

HWY_INLINE void PutRow(const BandRow& row, float* to) { FOR_VECTORS(i) Put(row[i], to + i * kLanes); }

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
  constexpr int kVectors = kWidth / kLanes, kRows = kTileRows * kBandVectors / kVectors;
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
  explicit Chunker(Strip* matrix) : strips_(matrix) {
    for (int band = 0; band < kBands; ++band) {
      for (int key = 0; key < kSize; key += kPerWord) {
        FOR_VECTORS(i) {
          Put(AcrossRows(Get(State(band, key, i)), Get(State(band, key + kPerWord - 1, i))),
              state_words_[band][key / kPerWord] + i * kLanes);
        }
      }
    }
  }

  // `meanwhile` is called once for each piece of each token, at an even pace.
  template <class Meanwhile>
  void Advance(Tokens& tokens, Meanwhile meanwhile) {
    Pad(tokens);
    Mix(tokens);
    for (int band = 0; band < kBands; ++band) {
      Multiply(key_query_words_, state_words_[band], recalled_);
      Solve(tokens, band * kBandWidth);
      for (int key = 0; key < kSize; key += kTileRows) {
        constexpr int kKeysPerCall = kBands * kSize / (kChunk * Head::kPieces);
        if (key % kKeysPerCall == 0) meanwhile((band * kSize + key) / kKeysPerCall);
        Update(band, key);
      }
    }
  }

 private:
  HWY_INLINE float* State(int band, int key, int vector) const {
    return strips_[band * (kBandVectors / kStripVectors) + vector / kStripVectors][key] +
           vector % kStripVectors * kLanes;
  }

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
    float (*deltas)[kBandWidth] = recalled_;
    for (int t = 0; t < kChunk; ++t) {
      BandRow delta, out;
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
    for (int t = 0; t < kChunk; ++t) Scale(deltas[t], kBandWidth, until_end_[t], deltas[t]);
    PackAcrossRows(deltas, kChunkWords, delta_words_);
  }

  // Decays a tile of keys, and adds the chunk's deltas.
  HWY_INLINE void Update(int band, int first) {
    BandRow sums[kTileRows];
    FOR_TILE_ROWS(key) {
      FOR_VECTORS(i) sums[key][i] = Splat(since_start_[kChunk - 1]) * Get(State(band, first + key, i));
    }
    for (int word = 0; word < kChunkWords; ++word) {
      FOR_TILE_ROWS(key) {
        const Floats factor = Splat(keys_across_tokens_[word][first + key]);
        FOR_VECTORS(i)
        sums[key][i] = MulAddWords(factor, Get(delta_words_[word] + i * kLanes), sums[key][i]);
      }
    }
    FOR_TILE_ROWS(key) {
      FOR_VECTORS(i) Put(sums[key][i], State(band, first + key, i));
      if (key % kPerWord != 0) continue;
      float* words = state_words_[band][(first + key) / kPerWord];
      FOR_VECTORS(i) Put(AcrossRows(sums[key][i], sums[key + kPerWord - 1][i]), words + i * kLanes);
    }
  }

  float state_words_[kBands][kKeyWords][kBandWidth];
  float key_query_words_[2 * kChunk][kKeyWords];
  float keys_across_tokens_[kChunkWords][kSize];
  float delta_words_[kChunkWords][kBandWidth];
  float recalled_[2 * kChunk][kBandWidth];  // S^T k, then S^T q
  float mixing_[2 * kChunk][kChunk];        // -beta_i D(i, j) k_i.k_j, then D(i, j) q_i.k_j
  float since_start_[kChunk];               // D(i, -1)
  float until_end_[kChunk];                 // D(last, j)
  Strip* strips_;
};

void Prefill(const GatedDelta& op, int index, int head_index, Scratch& scratch) {
  const Segment& segment = op.batch.segments[index];
  const Head head(op, segment, head_index);
  Strip* matrix = head.Matrix(head.pages());
  if (segment.position == 0) std::memset(matrix, 0, kStateBlockBytes);
  Tokens& tokens = *scratch.Take<Tokens>(1);
  Chunker& chunker = *new (scratch.Take<Chunker>(1)) Chunker(matrix);
  for (int first = segment.position; first < head.end(); first += kChunk) {
    head.Read(first, std::min(kChunk, head.end() - first), tokens);
    chunker.Advance(tokens, [&](int i) HWY_ATTR {
      head.PrefetchRow(first + kChunk + i / Head::kPieces, i % Head::kPieces);
    });
    head.Write(first, tokens);

    for (const Snapshot& snapshot : std::span(op.batch.snapshots, op.batch.snapshot_count)) {
      if (snapshot.segment != index || snapshot.position != first + tokens.count) continue;
      std::memcpy(head.Matrix(snapshot.pages), matrix, kStateBlockBytes);
      head.KeepInputs(snapshot.pages, snapshot.position, snapshot.position);
    }
  }
  head.KeepInputs(head.pages(), head.end(), head.end());
}

#undef FOR_VECTORS
#undef FOR_TILE_ROWS

}  // namespace
}  // namespace mekong::kernels::cpu::HWY_NAMESPACE::gdn
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::kernels::cpu {

HWY_EXPORT_T(kPrefill, gdn::Prefill);

void RunPrefill(const GatedDelta& op, Context& context) {
  const int heads = op.heads.heads;
  context.ParallelFor(op.batch.sequences * heads, [&](int task, Scratch& scratch) {
    HWY_DYNAMIC_DISPATCH_T(kPrefill)(op, task / heads, task % heads, scratch);
  });
}

}  // namespace mekong::kernels::cpu
#endif
