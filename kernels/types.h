// The element types and views that every op is described in. Compiled by the host compiler and by nvcc.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define MEKONG_HOST_DEVICE __host__ __device__
#else
#define MEKONG_HOST_DEVICE
#endif

namespace mekong::kernels {

template <class To, class From>
MEKONG_HOST_DEVICE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

template <class T>
MEKONG_HOST_DEVICE constexpr T DivideUp(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
MEKONG_HOST_DEVICE constexpr T RoundUp(T value, std::type_identity_t<T> multiple) {
  return DivideUp(value, multiple) * multiple;
}

struct Bf16 {
  uint16_t bits;
};

MEKONG_HOST_DEVICE inline float ToFloat(Bf16 value) { return BitCast<float>(uint32_t{value.bits} << 16); }

// Rounds to nearest, ties to even. NaN stays NaN.
MEKONG_HOST_DEVICE inline Bf16 ToBf16(float value) {
  const auto bits = BitCast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return {0x7fc0};
  return {static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// A row-major view that owns nothing. Activations' rows start on 16-byte boundaries.
template <class T>
struct Matrix {
  T* data = nullptr;
  int rows = 0;
  int columns = 0;
  int64_t stride = 0;  // elements from one row to the next

  MEKONG_HOST_DEVICE T* operator[](int row) const { return data + row * stride; }
  MEKONG_HOST_DEVICE Matrix Rows(int first, int count) const {
    return {(*this)[first], count, columns, stride};
  }
  MEKONG_HOST_DEVICE Matrix Columns(int first, int count) const {
    return {data + first, rows, count, stride};
  }
  template <class Const>
    requires std::is_same_v<Const, const T>
  MEKONG_HOST_DEVICE operator Matrix<Const>() const {
    return {data, rows, columns, stride};
  }
};

// A rank's heads, and the shared heads that they read: KV heads for queries, key heads for GDN values.
struct HeadMap {
  int heads = 0;
  int shared_heads = 0;
  int group = 1;   // heads that read one shared head, in the whole model
  int offset = 0;  // heads of the first group that lower ranks hold

  MEKONG_HOST_DEVICE int SharedHead(int head) const { return (offset + head) / group; }
};

}  // namespace mekong::kernels
