#include "checkpoint/stored_tensor.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "checkpoint/encodings/tensor_reader.h"
#include "process/quoted.h"

namespace mekong::checkpoint {

absl::StatusOr<std::vector<float>> StoredTensor::ReadFloats(Span rows, Span columns) const {
  std::vector<float> values(rows.count * columns.count);
  const kernels::Matrix<float> out{values.data(), static_cast<int>(rows.count),
                                   static_cast<int>(columns.count), columns.count};
  ABSL_RETURN_IF_ERROR(TensorReader().Floats(*this, rows, columns, out));
  return values;
}

absl::Status TensorError(std::string_view name, const StoredTensor& tensor, std::string_view problem) {
  return absl::InvalidArgumentError(
      absl::StrCat(tensor.file->path(), ": tensor ",
                   process::Quoted(tensor.stored_name.empty() ? name : tensor.stored_name), " ", problem));
}

}  // namespace mekong::checkpoint
