#include "checkpoint/encodings/tensor_reader.h"

#include <algorithm>

#include "absl/status/status_macros.h"

namespace mekong::checkpoint {
namespace {

using enum kernels::Codes;
using enum kernels::Scaling;
using kernels::Bf16;
using kernels::kScaleBlock;
using kernels::Matrix;
using kernels::WeightFormat;

// Where the run that holds `index` ends, or else the span.
int64_t EndOfRun(const Order& order, int64_t index, Span span) {
  return order.places.empty() ? span.end() : std::min(span.end(), (index / order.run + 1) * order.run);
}

template <class T>
Matrix<T> PartOf(Matrix<T> whole, const Region& region, int row, int column) {
  return whole.Rows(row, region.rows.count).Columns(column, region.columns.count);
}

bool FitsZeroPoint32(WeightFormat format) {
  return format.integer() && format.group() >= 32 && format.scaling != kHalfMin32 &&
         format.scaling != kNestedMin32;
}

// Turns the codes into levels where they lie, and writes their scales as kZeroPoint32.
void ToZeroPoint32(const CodedRows& from, Matrix<uint32_t> words) {
  const WeightFormat format = from.format;
  for (int row = 0; row < words.rows; ++row) {
    for (int first = 0; first < from.codes.columns; first += 32) {
      const kernels::GroupScale scale =
          kernels::ScaleOf(format, from.scales[row] + first / kScaleBlock * format.scale_words(),
                           first % kScaleBlock / format.group());
      words[row][first / 32] = ZeroPointWord(scale.scale, scale.zero);
    }
    if (format.codes != kTable4) continue;
    for (int i = 0; i < from.codes.columns; ++i)
      from.codes[row][i] = kernels::LevelOf(kTable4, from.codes[row][i]);
  }
}

}  // namespace

WeightFormat CommonFormat(WeightFormat one, WeightFormat other) {
  if (one == other) return one;
  if (FitsZeroPoint32(one) && FitsZeroPoint32(other)) {
    return {one.codes == kInt4 && other.codes == kInt4 ? kInt4 : kInt8, kZeroPoint32};
  }
  // Those that are left with one scaling count their codes from zero.
  if (one.scaling == other.scaling) return one.bits() > other.bits() ? one : other;
  return kernels::kBf16Format;
}

template <class Read>
absl::Status TensorReader::ForEachRegion(const StoredTensor& tensor, Span rows, Span columns, Read read) {
  if (rows.count == 0 || columns.count == 0) return absl::OkStatus();
  const auto hold = [&](int64_t first, int64_t count) {
    const int64_t row_bytes = tensor.bytes / tensor.rows();
    return buffers_.values.Hold(tensor, {first * row_bytes, count * row_bytes});
  };
  // Rows that have only moved among their neighbours take one read.
  if (!tensor.row_order.places.empty()) {
    int64_t first = INT64_MAX, last = 0;
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      first = std::min(first, tensor.row_order(row));
      last = std::max(last, tensor.row_order(row));
    }
    if (last - first < rows.count + 256) {
      ABSL_RETURN_IF_ERROR(hold(first, last + 1 - first));
    }
  }
  for (int64_t row = rows.first, bottom; row < rows.end(); row = bottom) {
    bottom = EndOfRun(tensor.row_order, row, rows);
    const Span stored_rows{tensor.row_order(row), bottom - row};
    if (!tensor.column_order.places.empty()) {
      ABSL_RETURN_IF_ERROR(hold(stored_rows.first, stored_rows.count));
    }
    for (int64_t column = columns.first, right; column < columns.end(); column = right) {
      right = EndOfRun(tensor.column_order, column, columns);
      const Region region{tensor, stored_rows, {tensor.column_order(column), right - column}, buffers_};
      ABSL_RETURN_IF_ERROR(read(region, row - rows.first, column - columns.first));
    }
  }
  return absl::OkStatus();
}

absl::Status TensorReader::Floats(const StoredTensor& tensor, Span rows, Span columns, Matrix<float> out) {
  return ForEachRegion(tensor, rows, columns, [&](const Region& region, int row, int column) {
    return tensor.encoding->ReadFloats(region, PartOf(out, region, row, column));
  });
}

absl::StatusOr<kernels::WeightRows> TensorReader::Rows(const StoredTensor& tensor, Span rows, Span columns,
                                                       WeightFormat format) {
  if (format == kernels::kBf16Format) {
    const Matrix<Bf16> out = values_.Matrix<Bf16>(rows.count, columns.count);
    ABSL_RETURN_IF_ERROR(ForEachRegion(tensor, rows, columns, [&](const Region& region, int row, int column) {
      return tensor.encoding->ReadBf16(region, PartOf(out, region, row, column));
    }));
    return kernels::WeightRows{.rows = out.rows, .values = out.data};
  }
  const WeightFormat own = tensor.encoding->Format(columns);
  CodedRows out = EmptyRows(own, rows.count, columns.count, values_, words_);
  ABSL_RETURN_IF_ERROR(ForEachRegion(tensor, rows, columns, [&](const Region& region, int row, int column) {
    const auto words = [&](int64_t count) {
      return kernels::DivideUp(count, kScaleBlock) * own.scale_words();
    };
    return tensor.encoding->ReadCodes(
        region,
        {own, PartOf(out.codes, region, row, column),
         out.scales.Rows(row, region.rows.count).Columns(words(column), words(region.columns.count))});
  }));
  ABSL_RETURN_IF_ERROR(CheckScales(out));
  if (format.scaling != own.scaling) {
    const Matrix<uint32_t> words = EmptyRows(format, rows.count, columns.count, values_, converted_).scales;
    ToZeroPoint32(out, words);
    out.scales = words;
  }
  return kernels::WeightRows{.rows = out.codes.rows, .values = out.codes.data, .scales = out.scales.data};
}

absl::StatusOr<kernels::WeightRows> TensorReader::PaddedRows(const StoredTensor& tensor, Span rows,
                                                             Span columns, Padding padding) {
  ABSL_ASSIGN_OR_RETURN(kernels::WeightRows read, Rows(tensor, rows, columns, kernels::kBf16Format));
  const auto* from = static_cast<const Bf16*>(read.values);
  Bf16* to = converted_.Matrix<Bf16>(rows.count, padding(columns.count)).data;
  read.values = to;
  for (int64_t done = 0; done < rows.count * columns.count; done += padding.run) {
    to = std::fill_n(std::copy_n(from + done, padding.run, to), padding.padded - padding.run, Bf16{});
  }
  return read;
}

}  // namespace mekong::checkpoint
