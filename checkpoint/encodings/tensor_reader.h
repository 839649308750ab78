// Reads stored tensors in the order of transformers, and in the formats that devices take.
#pragma once

#include "absl/status/statusor.h"
#include "checkpoint/encodings/encoding.h"
#include "kernels/weight.h"

namespace mekong::checkpoint {

// The narrowest format that holds the values of both exactly; otherwise bf16.
kernels::WeightFormat CommonFormat(kernels::WeightFormat one, kernels::WeightFormat other);

// For one thread. Rows last until the next call. Damaged values give the error of CheckScales.
class TensorReader {
 public:
  absl::Status Floats(const StoredTensor& tensor, Span rows, Span columns, kernels::Matrix<float> out);

  // `format` is the tensor's own for these columns, what CommonFormat made of that, or bf16.
  absl::StatusOr<kernels::WeightRows> Rows(const StoredTensor& tensor, Span rows, Span columns,
                                           kernels::WeightFormat format);
  // In bf16.
  absl::StatusOr<kernels::WeightRows> PaddedRows(const StoredTensor& tensor, Span rows, Span columns,
                                                 Padding padding);

 private:
  // Calls read(region, row, column) for each part that the file has in one piece.
  template <class Read>
  absl::Status ForEachRegion(const StoredTensor& tensor, Span rows, Span columns, Read read);

  ReadBuffers buffers_;
  Scratch values_, words_, converted_;
};

}  // namespace mekong::checkpoint
