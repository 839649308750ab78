// Weight matrices, stored in whatever layout their device multiplies fastest.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/weight_format.h"

namespace mekong::kernels {

// `count` matrices of [rows, columns], one for each expert. Any of the three may be zero.
struct WeightShape {
  int rows = 0;     // output features, any number
  int columns = 0;  // input features: a multiple of 64, and of kScaleBlock in FP8
  int count = 1;
  // The first half of the rows are a SwiGLU's gates and the second its values; it has rows / 2 outputs.
  bool swiglu = false;
  WeightFormat format = kBf16Format;

  constexpr int outputs() const { return swiglu ? rows / 2 : rows; }
  constexpr int scale_words() const {
    return DivideUp(columns, kScaleBlock) * format.scale_words();
  }  // a row's
};

struct Weight {
  WeightShape shape;
  std::byte* data = nullptr;  // Device::WeightBytes(shape) of zeroed device memory, filled by Device::Pack
};

// Consecutive rows of one matrix of a Weight, dense and row-major in host memory, in the weight's format.
struct WeightRows {
  int matrix = 0;
  int first_row = 0;
  int rows = 0;
  const void* values = nullptr;      // [rows, columns]: bf16, or else a byte for each code
  const uint32_t* scales = nullptr;  // [rows, scale_words()]
};

}  // namespace mekong::kernels
