// The tensors of a folder's safetensors files. Values are read on demand, and nothing is mapped.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/file.h"

namespace mekong::checkpoint {

inline constexpr char kWeightsFile[] = "model.safetensors";
inline constexpr char kIndexFile[] = "model.safetensors.index.json";

struct Span {
  int64_t first = 0;
  int64_t count = 0;
};

// A tensor is read as a matrix: its last dimension is the columns, and all others together the rows. A vector
// is one column, and a 3-D convolution has a row for each output.
inline int64_t ColumnsOf(const std::vector<int64_t>& shape) {
  if (shape.size() == 5) return shape[1] * shape[2] * shape[3] * shape[4];
  return shape.size() > 1 ? shape.back() : 1;
}

struct StoredTensor {
  enum class Type { kBf16, kF16, kF32, kFp8, kOther };

  Type type;
  std::string type_name;
  std::vector<int64_t> shape;
  std::shared_ptr<const File> file;
  int64_t offset;
  int64_t bytes;
  // NAME_scale_inv, if it exists: a multiplier for each block of 128 rows and 128 columns.
  const StoredTensor* scales = nullptr;

  int64_t columns() const { return ColumnsOf(shape); }

  // These are dense and row-major, and several threads may call them at once.
  absl::Status ReadRaw(Span rows, Span columns, void* out) const;
  absl::StatusOr<std::vector<float>> ReadFloats(Span rows, Span columns) const;  // with any scales applied
  // For each row, the scale of each block that `columns` touches.
  absl::StatusOr<std::vector<float>> ReadScales(Span rows, Span columns) const;
};

// By name. It may be moved but not copied, as tensors point to their scales.
using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

// The names of the files with the weights: those of the folder's index, or else model.safetensors, which
// `has_single` says is there or on its way. None can lead out of the folder.
absl::StatusOr<std::set<std::string>> WeightFiles(const std::filesystem::path& folder, bool has_single);

// Opens those files and checks their headers.
absl::StatusOr<StoredTensors> OpenTensors(const std::filesystem::path& folder);

}  // namespace mekong::checkpoint
