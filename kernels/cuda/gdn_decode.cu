// Gated DeltaNet's recurrence, whole, in one kernel. A block keeps one head's matrix in registers.
#include <cmath>
#include <cstdint>

#include "kernels/cuda/enqueue.h"
#include "kernels/cuda/gdn.h"

namespace mekong::kernels::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBurst = kThreads / kGdnPieces;  // tokens prepared at once

struct DecodeShared {
  struct alignas(16) Vector {
    float at[kGdnHeadSize];
  };

  Vector taps[kConvTaps][kGdnParts];
  Vector norm;
  Vector tokens[kBurst][kGdnParts];  // what a query reads replaces its token's value
  uint4 z[kThreads];
  float decay[kBurst], beta[kBurst];
};

// A thread's part of the matrix: 4 values by 16 keys. Eight neighbouring lanes span the keys, so that
// together they read whole lines of global memory, and shared memory without conflicts.
class MatrixPart {
 public:
  __device__ void Read(const float* matrix, bool zero) {
    ForEach([&](float4& x, int offset) { x = zero ? float4{} : Load<float4>(matrix + offset); });
  }
  __device__ void Write(float* matrix) {
    ForEach([&](const float4& x, int offset) { Store(matrix + offset, x); });
  }

  __device__ void Update(const float* key, const float* value, float decay, float beta) {
    float recalled[kValues];
    Multiply(key, recalled);
    const auto v = Load<float4>(value + FirstValue());
    const float wanted[] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto k = Load<float4>(key + FirstKey(run));
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const float delta = beta * fmaf(-decay, recalled[i], wanted[i]);
        float4& x = at_[i][run];
        x = {fmaf(k.x, delta, x.x * decay), fmaf(k.y, delta, x.y * decay), fmaf(k.z, delta, x.z * decay),
             fmaf(k.w, delta, x.w * decay)};
      }
    }
  }

  __device__ void Answer(const float* query, float* out) const {
    float read[kValues];
    Multiply(query, read);
    __syncwarp();
    if (threadIdx.x % kKeyLanes == 0) Store(out + FirstValue(), float4{read[0], read[1], read[2], read[3]});
  }

 private:
  static constexpr int kValues = 4, kRuns = 4, kKeyLanes = 8;

  __device__ static int FirstValue() { return threadIdx.x / kKeyLanes * kValues; }
  __device__ static int FirstKey(int run) { return (run * kKeyLanes + threadIdx.x % kKeyLanes) * 4; }

  template <class Visit>
  __device__ __forceinline__ void ForEach(Visit visit) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        visit(at_[i][run], (FirstValue() + i) * kGdnHeadSize + FirstKey(run));
    }
  }

  __device__ void Multiply(const float* vector, float (&sums)[kValues]) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      float sum = 0;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const float4 x = at_[i][run], y = Load<float4>(vector + FirstKey(run));
        sum = fmaf(x.w, y.w, fmaf(x.z, y.z, fmaf(x.y, y.y, fmaf(x.x, y.x, sum))));
      }
      sums[i] = sum;
    }
#pragma unroll
    for (float& sum : sums) sum = WarpSum<kKeyLanes>(sum);
  }

  float4 at_[kValues][kRuns];
};

// A warp copies a vector.
__device__ void StartWeightCopies(const GatedDelta& op, const GdnHead& head, DecodeShared& shared) {
#pragma unroll 1
  for (int i = Warp(); i < kConvTaps * kGdnParts; i += kThreads / kWarpSize) {
    const int tap = i / kGdnParts, part = i % kGdnParts;
    CopyAsync(shared.taps[tap][part].at + Lane() * 4,
              op.conv + tap * ConvChannels(op.heads) + head.Column(part) + Lane() * 4);
  }
  if (Warp() == 0) CopyAsync(shared.norm.at + Lane() * 4, op.norm + Lane() * 4);
  CommitCopies();
}

// Convolves the last `parts` parts of `count` tokens, and works out their gates.
__device__ void Prepare(const GdnHead& head, int first, int count, int parts, DecodeShared& shared) {
  // The last warp has the least to convolve.
  if (const int token = kThreads - 1 - threadIdx.x; token < count) {
    const Gates gates = head.GatesAt(first + token);
    shared.decay[token] = expf(gates.log_decay);
    shared.beta[token] = gates.beta;
  }
  const int piece = threadIdx.x % kGdnPieces, items = count * parts;
  for (int pair = 2 * Warp(); pair < items; pair += kBurst) {
    const int wanted = pair + Lane() / kGdnPieces, item = min(wanted, items - 1);
    const int token = item / parts, part = kValuePart - item % parts;
    uint4 window[kConvTaps];
#pragma unroll
    for (int tap = 0; tap < kConvTaps; ++tap) {
      window[tap] = head.Input(first + token - kConvHistory + tap, part, piece);
    }
    float x[kPiece] = {}, weights[kPiece];
#pragma unroll
    for (int tap = 0; tap < kConvTaps; ++tap) {
      LoadFloats(weights, shared.taps[tap][part].at + piece * kPiece);
      AddTap(x, weights, window[tap]);
    }
    Activate(x, part);
    if (wanted == item) {
      float* to = shared.tokens[token][part].at + piece * kPiece;
      Store(to, float4{x[0], x[1], x[2], x[3]});
      Store(to + 4, float4{x[4], x[5], x[6], x[7]});
    }
  }
}

// If `early`, the previous kernel writes only `in`, so the matrix is read and brought up to date meanwhile.
__global__ void __launch_bounds__(kThreads, 2) GdnDecode(const __grid_constant__ GatedDelta op, bool early) {
  auto& shared = Shared<DecodeShared>();
  if (!early) WaitForPreviousKernel();
  const Segment segment = op.batch.segments[blockIdx.y];
  const int32_t* pages = op.cache.state_pages[segment.slot];
  const GdnHead head(op, segment, blockIdx.x);
  const int end = segment.position + segment.rows;

  StartWeightCopies(op, head, shared);
  float* stored = head.StoredMatrix(pages);
  MatrixPart matrix;
  matrix.Read(stored, segment.state_position == 0);

  // The ring's tokens and then the pass's go through the same instructions.
  for (int first = segment.state_position, count = 0; first < end; first += count) {
    const bool redo = first < segment.position;
    count = min(kBurst, (redo ? segment.position : end) - first);
    WaitForCopies<0>();
    __syncthreads();
    if (early && first == segment.position) WaitForPreviousKernel();
    const int own = threadIdx.x / kGdnPieces, own_token = min(own, count - 1);
    if (!redo) CopyAsync(&shared.z[threadIdx.x], GatePiece(op, head.Row(first + own_token), blockIdx.x));
    CommitCopies();
    Prepare(head, first, count, redo ? kGdnParts - 1 : kGdnParts, shared);
    __syncthreads();

    for (int token = 0; token < count; ++token) {
      auto& [query, key, value] = shared.tokens[token];
      matrix.Update(key.at, value.at, shared.decay[token], shared.beta[token]);
      if (!redo) matrix.Answer(query.at, value.at);
      if (first + token + 1 == segment.commit_position) matrix.Write(stored);
    }
    if (redo) continue;

    WaitForCopies<0>();
    __syncthreads();
    if (2 * Warp() >= count) continue;
    float read[kPiece];
    LoadFloats(read, shared.tokens[own_token][kValuePart].at + PieceColumn());
    const uint4 result = GatedNorm(read, shared.z[threadIdx.x], shared.norm.at, op.epsilon);
    if (own < count)
      StoreGlobal(op.out[head.Row(first + own)] + blockIdx.x * kGdnHeadSize + PieceColumn(), result);
  }

  // Only this block uses the ring, and it has finished reading it.
  head.KeepInputs(head.Ring(pages), segment.commit_position, end, kThreads - 1 - threadIdx.x, kThreads);
}

}  // namespace

void Enqueue(const GatedDelta& op, Stream& stream) {
  if (op.batch.phase == Phase::kPrefill) return EnqueueGdnPrefill(op, stream);
  stream.Launch(GdnDecode, {dim3(op.heads.heads, op.batch.sequences), kThreads, sizeof(DecodeShared)}, op,
                stream.FollowsProjection());
}

}  // namespace mekong::kernels::cuda
