// The keywords, types and functions of CUDA C++ that the kernels use, for the host compiler.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>
#include <utility>

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses)
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(count)

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

#define MEKONG_VECTORS(name, T)                              \
  struct alignas(8) name##2 { T x, y; };                     \
  struct alignas(16) name##4 { T x, y, z, w; };              \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
MEKONG_VECTORS(int, int)
MEKONG_VECTORS(uint, unsigned)
MEKONG_VECTORS(float, float)
#undef MEKONG_VECTORS

// One fiber runs at a time, and the scheduler keeps these up to date.
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

int __syncthreads_count(int predicate);
inline void __syncthreads() { __syncthreads_count(0); }
inline int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) > 0; }
void __syncwarp();
inline void __threadfence() {}
[[noreturn]] void __trap();

template <class T>
T __ldcg(const T* pointer) {
  return *pointer;
}

template <class A, class B>
constexpr std::common_type_t<A, B> min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}
template <class A, class B>
constexpr std::common_type_t<A, B> max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b);
}

// There are none for floats, whose sums would depend on the order of arrival.
#define MEKONG_ATOMIC(name, result)                  \
  template <std::integral T>                         \
  T name(T* target, std::type_identity_t<T> value) { \
    return std::exchange(*target, result);           \
  }
MEKONG_ATOMIC(atomicAdd, *target + value)
MEKONG_ATOMIC(atomicInc, *target >= value ? 0 : *target + 1)
MEKONG_ATOMIC(atomicMax, max(*target, value))
MEKONG_ATOMIC(atomicMin, min(*target, value))
MEKONG_ATOMIC(atomicOr, *target | value)
MEKONG_ATOMIC(atomicAnd, *target& value)
MEKONG_ATOMIC(atomicExch, value)
#undef MEKONG_ATOMIC

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return std::countl_zero(static_cast<unsigned>(bits)); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
using std::isfinite, std::isinf, std::isnan;

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  const auto pick = [&](int i) { return (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses)
