#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/types.h"

namespace mekong::kernels {

// A token's place in time, height and width. For text, all three are its position.
struct RopePosition {
  int32_t axes[3];
};

// The cosines and sines that Attention rotates by, made once a pass.
struct MakeRotation {
  const RopePosition* positions;  // [rows]
  const float* frequencies;       // [pairs]
  const int32_t* axes;            // [pairs]
  float magnitude;
  Matrix<float> out;  // [rows, 2 * pairs]

  int64_t items() const { return int64_t{out.rows} * (out.columns / 2); }
  MEKONG_HOST_DEVICE void operator()(int64_t item) const {
    const int pairs = out.columns / 2, row = item / pairs, pair = item % pairs;
    const float angle = static_cast<float>(positions[row].axes[axes[pair]]) * frequencies[pair];
    out[row][pair] = cosf(angle) * magnitude;
    out[row][pairs + pair] = sinf(angle) * magnitude;
  }
};

}  // namespace mekong::kernels
