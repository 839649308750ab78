// Small building blocks of kernels. Every sum here has a fixed order.
#pragma once

#include <cstdint>

#include "kernels/cuda/ptx.h"
#include "kernels/types.h"

namespace mekong::kernels::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr float kLog2E = 1.4426950408889634f;

__device__ inline int Lane() { return threadIdx.x % kWarpSize; }
__device__ inline int Warp() { return threadIdx.x / kWarpSize; }

// Over each aligned run of kLanes lanes, all of which get the same bits.
template <int kLanes = kWarpSize>
__device__ inline float WarpSum(float value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value += ShuffleXor(value, mask);
  return value;
}

template <int kLanes = kWarpSize>
__device__ inline float WarpMax(float value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value = fmaxf(value, ShuffleXor(value, mask));
  return value;
}

// Called by the whole block, with a float of shared memory for each warp. Reuse those only after a barrier.
__device__ inline float BlockSum(float value, float* shared) {
  value = WarpSum(value);
  if (Lane() == 0) shared[Warp()] = value;
  __syncthreads();
  return WarpSum(Lane() < blockDim.x / kWarpSize ? shared[Lane()] : 0.0f);
}

// Called by the whole of `blocks` blocks that share one of Stream::Counters. True in the last to come, which
// then sees what the others wrote before. `flag` is in shared memory.
__device__ inline bool ArrivesLast(int* counter, int blocks, int& flag) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    flag = atomicAdd(counter, 1) == blocks - 1;
    if (flag) *counter = 0;
    __threadfence();
  }
  __syncthreads();
  return flag;
}

// One access of sizeof(T) bytes, which must be aligned to as many.
template <class T>
__device__ inline T Load(const void* from) {
  return *static_cast<const T*>(from);
}
template <class T>
__device__ inline void Store(void* to, T value) {
  *static_cast<T*>(to) = value;
}

__device__ inline float2 UnpackBf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

__device__ inline void UnpackPiece(float (&values)[8], uint4 bits) {
  const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = UnpackBf16(pairs[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

__device__ inline uint4 PackPiece(const float (&v)[8]) {
  return {PackBf16(v[0], v[1]), PackBf16(v[2], v[3]), PackBf16(v[4], v[5]), PackBf16(v[6], v[7])};
}

__device__ inline void LoadBf16x8(float (&values)[8], const Bf16* from) {
  UnpackPiece(values, Load<uint4>(from));
}
__device__ inline void StoreBf16x8(Bf16* to, const float (&values)[8]) { Store(to, PackPiece(values)); }

// Names an operand of WarpgroupMma: 32 bytes of each row of a tile in shared memory. The tile is aligned to
// 1,024 bytes, its rows have 128, and the 16-byte chunk c of row r lies at c ^ r % 8.
__device__ inline uint64_t Descriptor(const void* tile, int first_byte) {
  constexpr uint64_t kSwizzle128 = 1, kEightRows = 1024 / 16;
  return kSwizzle128 << 62 | kEightRows << 32 | 1 << 16 |
         ((SharedAddress(tile) / 16 & 0x3fff) + first_byte / 16);
}

__device__ inline float FastExp(float x) { return FastExp2(x * kLog2E); }
__device__ inline float Sigmoid(float x) { return FastReciprocal(1 + FastExp(-x)); }
__device__ inline float Silu(float x) { return x * Sigmoid(x); }

}  // namespace mekong::kernels::cuda
