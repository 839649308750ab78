// The quantised weights of safetensors files, whose scales and zeros are tensors of their own.
#pragma once

#include <memory>
#include <optional>

#include "checkpoint/stored_tensor.h"

namespace mekong::checkpoint {

// For a weight of [rows, columns] with `groups` scales to a row. Words have 32 bits, and fill from the low
// end.
enum class Packing {
  kFp8,    // E4M3
  kBytes,  // signed, as are any zeros
  kWords,  // [rows, words]; zeros [words, groups]
  kGptq,   // [words, rows]; scales [groups, rows]; zeros [groups, words]
  kAwq,    // [columns, words], with the even of eight rows before the odd; zeros likewise; scales as in kGptq
};

struct ScaledLayout {
  Packing packing;
  int bits = 8;
  // What shares a scale; 0 is all. Columns are a multiple of 32, and of 128 in FP8.
  int64_t group_rows = 1;
  int64_t group_columns = 0;
  StoredTensor scales;
  std::optional<StoredTensor> zeros;  // without them, the middle code is zero
  bool zeros_less_one = false;
};

// The parts' shapes must have been checked.
std::shared_ptr<const Encoding> ScaledEncoding(ScaledLayout layout);

}  // namespace mekong::checkpoint
