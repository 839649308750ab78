// How the tiled kernels bring their operands into shared memory, a stage at a time, and write their results.
#pragma once

#include "kernels/cuda/bias.h"
#include "kernels/cuda/tile_jobs.h"

namespace mekong::kernels::cuda {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kTileThreads = 2 * kWarpgroupThreads;  // that multiply; each warpgroup has half the rows
inline constexpr int kStageRowBytes = 128;

// A stage has the weights, their scales, and then 128 bytes of each token. Weights lie either in such rows
// too, or as in global memory, a panel's room for each strip. Chunk c of row r lies at c ^ Swizzle(r).
template <Family kWeights, bool kWarpgroups>
struct Stage {
  static constexpr Family kFamily = kWeights;
  static constexpr bool kFp8Inputs = kWarpgroups && kFamily == Family::kFp8;
  static constexpr int kSteps = kFp8Inputs ? 2 : 1;
  static constexpr bool kWeightsInRows = kFamily == Family::kBf16 || kFp8Inputs;
  static constexpr int kStripBytes = kWeightsInRows ? kStripRows * kStageRowBytes : kPanelBytes;
  static constexpr int kMostBlockWords = kFamily == Family::kBf16 ? 0 : kFamily == Family::kFp8 ? 1 : 4;
  static constexpr int kInputsOffset =
      RoundUp(kTileStrips * kStripBytes + kTileRows * 4 * kMostBlockWords, kWarpgroups ? 1024 : 128);

  MEKONG_HOST_DEVICE static constexpr int Bytes(int tokens) {
    return kInputsOffset + tokens * kStageRowBytes;
  }
  // With mma.sync, neighbouring rows miss each other's banks with any format's chunks.
  __device__ static int Swizzle(int row) { return kWarpgroups ? row % 8 : row % 2 * 5; }

  __device__ std::byte* Weights(int strip) const { return data + strip * kStripBytes; }
  // Only a stage that starts a block has them.
  __device__ uint32_t* Scales(int strip) const {
    return reinterpret_cast<uint32_t*>(Weights(kTileStrips)) + strip * kStripRows * kMostBlockWords;
  }
  __device__ std::byte* Inputs() const { return data + kInputsOffset; }

  std::byte* data;
};

// What writing an item's results needs, kept in shared memory meanwhile.
template <int kTokens>
struct ItemNotes {
  Item item;
  int output_rows[kTokens];
  alignas(8) float scales[kTokens];  // of FP8 inputs
};

// One of kThreads threads' share of the copies into each stage. Rows past the item's last token keep what
// they held, which only reaches sums that nobody writes.
template <class Stage, int kTokens, int kThreads>
class Loader {
 public:
  // From the even step `first` on.
  __device__ Loader(const Job& job, const Item& item, int first) : job_(job), tokens_(item.tokens) {
    const PackedWeight& weight = job.weight;
    const int strip = item.first_row / kStripRows;
    weights_ =
        Stage::kWeightsInRows
            ? weight.RowByte(item.matrix, item.first_row + Thread() / 8, Thread() % 8 * 16)
            : weight.Values(item.matrix, strip + Thread() / kStripChunks) + Thread() % kStripChunks * 16;
    weights_ = Opaque(weights_ + first * weight.step_bytes);
    scales_ = Opaque(weight.Scales(item.matrix, strip + Thread() / kScaleChunks, first / 2) +
                     Thread() % kScaleChunks * 4);
    pass_bytes_ = kPassStrips * weight.StripBytes();
  }

  __device__ void FindInputs(const Jobs& all, const Item& item, ItemNotes<kTokens>& notes) {
    if (Thread() == 0) notes.item = item;
#pragma unroll
    for (int pass = 0; pass < kInputPasses; ++pass) {
      input_chunks_[pass] = all.OutputRow(item, min(Token(pass), tokens_ - 1));
    }
#pragma unroll
    for (uint32_t& chunk : input_chunks_)
      chunk = all.InputRow(item, chunk) * (job_.in.stride / 16) + Thread() % 8;
#pragma unroll 1
    for (int token = Thread(); token < tokens_; token += kThreads) {
      const int row = all.OutputRow(item, token);
      notes.output_rows[token] = row + item.group * job_.in.rows;
      if constexpr (Stage::kFp8Inputs) notes.scales[token] = job_.in_scales[all.InputRow(item, row)];
    }
  }

  // For each stage in turn.
  __device__ void CopyWeights(int step, Stage stage) {
    constexpr bool kInteger = Stage::kFamily == Family::kInteger;
    const int bytes = kInteger ? job_.weight.step_bytes : Stage::kStripBytes;
    std::byte* to = stage.Weights(0) + 16 * (Stage::kWeightsInRows ? Swizzled() : Thread());
    if (Thread() % kStripChunks * 16 < bytes) {
      const std::byte* from = weights_;
#pragma unroll
      for (int pass = 0; pass < kTileStrips / kPassStrips; ++pass, from += pass_bytes_) {
        CopyAsync(to + pass * 16 * kThreads, from);
      }
    }
    weights_ = Opaque(weights_ + bytes);
    if (Stage::kFamily == Family::kBf16 || step % 2 != 0 || Thread() >= kTileStrips * kScaleChunks) return;
    const int words = kInteger ? job_.weight.block_words : 1;
    if (Thread() % kScaleChunks < 4 * words) CopyAsync(stage.Scales(0) + 4 * Thread(), scales_);
    scales_ = Opaque(scales_ + words * kStripRows);
  }

  __device__ void CopyInputs(int step, Stage stage) const {
    const auto* from = reinterpret_cast<const uint4*>(job_.in.data + step * (kStageRowBytes / Stage::kSteps));
    std::byte* to = stage.Inputs() + 16 * Swizzled();
#pragma unroll
    for (int pass = 0; pass < kInputPasses; ++pass) {
      if (Token(pass) < tokens_) CopyAsync(to + pass * 16 * kThreads, from + input_chunks_[pass]);
    }
  }

 private:
  static constexpr int kStripChunks = Stage::kStripBytes / 16, kPassStrips = kThreads / kStripChunks;
  static constexpr int kScaleChunks = Stage::kMostBlockWords > 1 ? 16 : 4;  // of a strip
  static constexpr int kInputPasses = kTokens * kStageRowBytes / 16 / kThreads;

  __device__ static int Thread() { return threadIdx.x % kThreads; }
  __device__ static int Token(int pass) { return pass * kThreads / 8 + Thread() / 8; }
  __device__ static int Swizzled() { return Thread() ^ Stage::Swizzle(Thread() / 8); }

  const Job& job_;
  const std::byte* weights_;
  const uint32_t* scales_;
  int tokens_;
  uint32_t pass_bytes_;
  uint32_t input_chunks_[kInputPasses];
};

// Where a warpgroup turns its results around, so that they are written 16 bytes at a time.
struct ResultMemory {
  static constexpr int kTokens = 64;
  static constexpr int kStride = kTileRows / 2 + 8;  // so that eight tokens use all banks

  alignas(16) Bf16 results[kTokens][kStride];
};

// Writes a warp's sums: kStrips strips from `first_strip` on, by kTiles times 8 tokens from `first_token` on.
// Whole warpgroups call it, with barriers 1 and 2.
template <int kStrips, int kTiles>
struct Results {
  __device__ void Write(ResultMemory (&memory)[2]) const {
    if (job.out.floats) return WriteFloats();
    constexpr int kRounds = DivideUp(8 * kTiles * kStrips, ResultMemory::kTokens);
    const int warpgroup = threadIdx.x / kWarpgroupThreads;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int first = round * ResultMemory::kTokens;
      if (first >= item.tokens) break;
      BarrierSync(1 + warpgroup, kWarpgroupThreads);
      // With two strips, a warp has a whole round's tokens or none of them.
      if (kStrips == 1 || first == first_token) Turn(kStrips == 1 ? first / 8 : 0, memory[warpgroup]);
      BarrierSync(1 + warpgroup, kWarpgroupThreads);
      WriteTurned(first, warpgroup, memory[warpgroup]);
    }
  }

  const float (&sums)[kStrips][kTiles][4];
  int first_strip, first_token;
  const Job& job;
  Item item;
  const int* output_rows;

 private:
  __device__ void WriteFloats() const {
    const Matrix<float> out = {static_cast<float*>(job.out.data), 0, job.out.columns, job.out.stride};
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int token = first_token + i / 2 * 8 + Lane() % 4 * 2 + i % 2;
      if (token >= item.tokens) break;
      float* row = out[output_rows[token]];
#pragma unroll
      for (int half = 0; half < 2 * kStrips; ++half) {
        const int column = item.first_row + first_strip * kStripRows + 8 * half + Lane() / 4;
        if (column < out.columns) row[column] = sums[half / 2][i / 2][half % 2 * 2 + i % 2];
      }
    }
  }

  __device__ void Turn(int first_tile, ResultMemory& memory) const {
    const auto for_each_two_tiles = [&](auto write) {
#pragma unroll
      for (int i = 0; i < kStrips * min(kTiles, ResultMemory::kTokens / 8) / 2; ++i) {
        const int strip = i % kStrips, tile = i / kStrips * 2;
        const int column = (first_strip + strip) % 4 * job.weight.StripOutputs();
        write(memory.results[8 * tile] + column, sums[strip] + first_tile + tile);
      }
    };
    constexpr int kStride = ResultMemory::kStride;
    if (job.weight.swiglu) {
      for_each_two_tiles([](Bf16* to, const float (*tiles)[4]) {
        const auto pair = [](const float (&four)[4]) {
          return PackBf16(Swiglu(four[0], four[2]), Swiglu(four[1], four[3]));
        };
        StoreTransposed(to, to + 8 * kStride, kStride, pair(tiles[0]), pair(tiles[1]));
      });
    } else {
      for_each_two_tiles([](Bf16* to, const float (*tiles)[4]) {
#pragma unroll
        for (int i = 0; i < 2; ++i, to += 8 * kStride) {
          StoreTransposed(to, to + 8, kStride, PackBf16(tiles[i][0], tiles[i][1]),
                          PackBf16(tiles[i][2], tiles[i][3]));
        }
      });
    }
  }

  __device__ void WriteTurned(int first, int warpgroup, const ResultMemory& memory) const {
    constexpr int kPassTokens = kWarpgroupThreads / 8, kPasses = ResultMemory::kTokens / kPassTokens;
    const int halved = job.weight.swiglu, thread = threadIdx.x % kWarpgroupThreads;
    const int offset = (thread & (7 >> halved)) * 8;
    const int column = ((item.first_row + warpgroup * kTileRows / 2) >> halved) + offset;
    const int left = job.out.columns - column, tokens = min(ResultMemory::kTokens, item.tokens - first);
    const auto token_of = [&](int pass) { return (thread + pass * kWarpgroupThreads) >> (3 - halved); };
    const auto target = [&](int token) {
      return static_cast<Bf16*>(job.out.data) + output_rows[first + token] * job.out.stride + column;
    };
    if (left < 8) {
#pragma unroll 1
      for (int pass = 0; token_of(pass) < tokens; ++pass) {
#pragma unroll 1
        for (int i = 0; i < left; ++i) target(token_of(pass))[i] = memory.results[token_of(pass)][offset + i];
      }
      return;
    }
    // All reads come first, so that they overlap.
    uint4 pieces[kPasses];
    Bf16* targets[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = min(token_of(pass), tokens - 1);
      pieces[pass] = Load<uint4>(memory.results[token] + offset);
      targets[pass] = target(token);
    }
    if (job.out.bias != nullptr) {
#pragma unroll
      for (uint4& piece : pieces) {
        piece = job.out.gelu ? Biased<Gelu::kTanh>(piece, job.out.bias + column)
                             : Biased<Gelu::kNone>(piece, job.out.bias + column);
      }
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (token_of(pass) < tokens) StoreGlobal(targets[pass], pieces[pass]);
    }
  }
};

}  // namespace mekong::kernels::cuda
