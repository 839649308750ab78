// The cache's pages, and how query and key heads are normed and rotated on their way to attention.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/attention.h"
#include "kernels/cuda/stream.h"
#include "kernels/cuda/tiles.h"

namespace mekong::kernels::cuda {

void EnqueueAppend(const Attention& op, Stream& stream);
// Appends too.
void EnqueueAttentionDecode(const Attention& op, Stream& stream);

// Calls visit(size) with the head size as a constant.
template <class Visit>
void WithHeadSize(const Attention& op, Visit visit) {
  const int size = op.cache.layout.head_size;
  if (size == 64) return visit(std::integral_constant<int, 64>());
  if (size == 128) return visit(std::integral_constant<int, 128>());
  visit(std::integral_constant<int, 256>());
}

template <int kSize>
__device__ int HeadColumns(const Attention& op) {
  return kSize == 128 ? op.HeadColumns() : kSize;
}

// One head's part of a page.
template <int kSize>
struct KvPage {
  Panel<kPageTokens, kSize> keys, values;

  __device__ static KvPage& In(const Attention& op, int page, int kv_head) {
    return *reinterpret_cast<KvPage*>(op.cache.Kv(page, op.layer * op.heads.shared_heads + kv_head));
  }
};

// Neighbouring lanes hold a head, a piece each. Fetch stands apart so that several can be under way at once.
template <int kSize>
class HeadRotator {
 public:
  static constexpr int kLanes = kSize / kPiece;

  struct Input {
    uint4 numbers;
    float cosines[kPiece], sines[kPiece];
  };

  __device__ static int Piece() { return threadIdx.x % kLanes; }

  // Reads only weights.
  __device__ HeadRotator(const Attention& op, const float* norm) : op_(op), normed_(norm != nullptr) {
    if (normed_) LoadFloats(weights_, norm + Piece() * kPiece);
  }

  // `head` counts through the whole row.
  __device__ uint4 Read(int row, int head) const {
    const int columns = HeadColumns<kSize>(op_), column = Piece() * kPiece;
    return column < columns ? Load<uint4>(op_.qkv[row] + head * columns + column) : uint4{};
  }

  __device__ Input Fetch(int row, int head) const {
    Input input = {Read(row, head)};
    if (Piece() < 2 * Half()) {
      const float* cosines = op_.rotation[row] + (Piece() < Half() ? Piece() : Piece() - Half()) * kPiece;
      LoadFloats(input.cosines, cosines);
      LoadFloats(input.sines, cosines + Half() * kPiece);
    }
    return input;
  }

  // Called by whole warps.
  __device__ uint4 Finish(const Input& input) const {
    float x[kPiece];
    UnpackPiece(x, input.numbers);
    const float scale = rsqrtf(SumOfSquares<kLanes>(x) / kSize + op_.epsilon);
    const bool low = Piece() < Half(), rotated = Piece() < 2 * Half();
    const int partner = Lane() + (low ? Half() : -Half());
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if (normed_) x[i] = x[i] * scale * weights_[i];
      const float other = Shuffle(x[i], partner);
      if (rotated) x[i] = fmaf(low ? -other : other, input.sines[i], x[i] * input.cosines[i]);
    }
    return PackPiece(x);
  }

 private:
  // Pieces in each half of the rotated dimensions.
  __device__ int Half() const { return op_.rotation.columns / (2 * kPiece); }

  const Attention& op_;
  bool normed_;
  float weights_[kPiece] = {};
};

// Writes one row's key and value for one KV head. Called by whole warps; spare lanes repeat the last row.
template <int kSize>
__device__ __forceinline__ void AppendRow(const Attention& op, const HeadRotator<kSize>& rotator,
                                          const Segment& segment, int row, int kv_head) {
  const int key = (op.gated ? 2 : 1) * op.heads.heads + kv_head, piece = rotator.Piece();
  const int position = segment.position + row - segment.first_row;
  const int page = op.cache.kv_pages[segment.slot][position / kPageTokens];
  const uint4 value = rotator.Read(row, key + op.heads.shared_heads);
  const uint4 rotated = rotator.Finish(rotator.Fetch(row, key));
  auto& to = KvPage<kSize>::In(op, page, kv_head);
  to.keys.Piece(position % kPageTokens, piece) = rotated;
  to.values.Piece(position % kPageTokens, piece) = value;
}

struct QueryPlace {
  int row;
  int head;
};

// By the whole block. place(i) names a query that exists, even for an i that the block has no use for.
template <int kThreads, int kQueries, int kSize, class Place>
__device__ __forceinline__ void StageQueries(const HeadRotator<kSize>& rotator,
                                             Panel<kQueries, kSize>& queries, Place place) {
  constexpr int kAtOnce = kThreads / HeadRotator<kSize>::kLanes;
  constexpr int kDepth = kQueries / kAtOnce < 4 ? kQueries / kAtOnce : 4;
  static_assert(kQueries % (kAtOnce * kDepth) == 0);
#pragma unroll 1
  for (int first = threadIdx.x / rotator.kLanes; first < kQueries; first += kAtOnce * kDepth) {
    typename HeadRotator<kSize>::Input inputs[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const QueryPlace query = place(first + i * kAtOnce);
      inputs[i] = rotator.Fetch(query.row, query.head);
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i)
      queries.Piece(first + i * kAtOnce, rotator.Piece()) = rotator.Finish(inputs[i]);
  }
}

}  // namespace mekong::kernels::cuda
