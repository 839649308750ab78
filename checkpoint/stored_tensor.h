// A checkpoint's tensors, whatever files hold them. Values are read on demand, and nothing is mapped.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "process/file.h"

namespace mekong::checkpoint {

class Encoding;

struct Span {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
};

// A tensor is read as a matrix: its last dimension is the columns, and all others together the rows. A vector
// is one column, and a 3-D convolution has a row for each output.
inline int64_t ColumnsOf(const std::vector<int64_t>& shape) {
  if (shape.size() == 5) return shape[1] * shape[2] * shape[3] * shape[4];
  return shape.size() > 1 ? shape.back() : 1;
}

// Where rows or columns are stored: the ith `run` of them is the file's places[i]th.
struct Order {
  int64_t run = 1;
  std::vector<int> places;  // empty if nothing has moved

  int64_t operator()(int64_t index) const {
    return places.empty() ? index : places[index / run] * run + index % run;
  }
};

// Each `run` stored rows or columns take `padded`, of which the last are zeros.
struct Padding {
  int64_t run = 1;
  int64_t padded = 1;

  int64_t operator()(int64_t index) const { return index / run * padded + index % run; }
};

// A tensor with the shape and order that transformers gives it.
struct StoredTensor {
  // What a converter has done to a vector's values w.
  enum class Folded { kNothing, kOneAdded, kNegatedExp };

  std::string type_name;
  std::shared_ptr<const Encoding> encoding;  // null if Mekong cannot read the type
  std::vector<int64_t> shape;
  // The values or codes. An encoding knows of any other tensors that it needs.
  std::shared_ptr<const process::File> file;
  int64_t offset = 0;
  int64_t bytes = 0;
  Order row_order;
  Order column_order;  // in runs of kernels::kScaleBlock
  Folded folded = Folded::kNothing;
  std::string stored_name;  // for messages, if the file calls it something else
  absl::Status flaw;        // why it cannot be used, which matters only if the model needs it

  int64_t columns() const { return ColumnsOf(shape); }
  int64_t rows() const {
    if (shape.size() == 1 || shape.size() == 5) return shape[0];
    uint64_t rows = 1;  // an unchecked shape may overflow
    for (size_t i = 1; i < shape.size(); ++i) rows *= shape[i - 1];
    return rows;
  }

  // Dense and row-major, with nothing unfolded. A TensorReader is faster for many reads, and gives codes too.
  absl::StatusOr<std::vector<float>> ReadFloats(Span rows, Span columns) const;
};

// "FILE: tensor NAME `problem`"
absl::Status TensorError(std::string_view name, const StoredTensor& tensor, std::string_view problem);

// By their names in transformers.
using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

}  // namespace mekong::checkpoint
