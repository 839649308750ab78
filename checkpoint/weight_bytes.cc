#include "checkpoint/weight_bytes.h"

#include <algorithm>

#include "absl/log/check.h"
#include "checkpoint/encodings/tensor_reader.h"

namespace mekong::checkpoint {
namespace {

using enum Declaration::Kind;
using kernels::WeightFormat;

WeightFormat FormatOf(const Declaration& declaration, const Slice& slice, const StoredTensors& stored) {
  const WeightFormat format = stored.at(slice.tensor).encoding->Format(declaration.columns);
  const bool widened = declaration.kind == kPlainMatrix || (declaration.kind == kLookup && !format.integer());
  return widened ? kernels::kBf16Format : format;
}

}  // namespace

Piece AsOnePiece(const Declaration& declaration, const StoredTensors& stored) {
  CHECK(!declaration.IsVector());
  kernels::WeightShape shape{declaration.rows, static_cast<int>(declaration.PaddedColumns()),
                             declaration.matrices, declaration.kind == kSwiglu};
  for (const Slice& slice : declaration.slices) {
    const WeightFormat format = FormatOf(declaration, slice, stored);
    shape.format = &slice == &declaration.slices.front() ? format : CommonFormat(shape.format, format);
  }
  return {shape, declaration.slices};
}

std::vector<Piece> PiecesOf(const Declaration& declaration, const StoredTensors& stored) {
  if (!declaration.divisible || declaration.rows == 0) return {AsOnePiece(declaration, stored)};
  std::vector<Piece> pieces;
  for (const Slice& slice : declaration.slices) {
    const WeightFormat format = FormatOf(declaration, slice, stored);
    if (pieces.empty() || pieces.back().shape.format != format) {
      pieces.push_back(
          {{.columns = static_cast<int>(declaration.columns.count), .format = format}, {&slice, 0}});
    }
    Piece& piece = pieces.back();
    piece.shape.rows += slice.rows.count;
    piece.slices = {piece.slices.data(), piece.slices.size() + 1};
  }
  pieces[0].shape.swiglu = declaration.kind == kSwiglu && pieces.size() == 1;
  return pieces;
}

int64_t DenseBytes(const kernels::WeightShape& shape) {
  const int64_t row_bytes = shape.columns * shape.format.bits() / 8 + shape.scale_words() * sizeof(uint32_t);
  return row_bytes * shape.rows * shape.count;
}

int64_t WeightBytes(const wire::ModelShape& shape, const wire::Shard& shard, const StoredTensors& stored,
                    absl::FunctionRef<int64_t(const kernels::WeightShape&)> matrix_bytes) {
  int64_t bytes = 0;
  for (const Declaration& declaration : DeclareParameters(shape, shard, stored)) {
    if (declaration.IsVector()) {
      bytes += declaration.VectorBytes();
    } else {
      for (const Piece& piece : PiecesOf(declaration, stored)) bytes += matrix_bytes(piece.shape);
    }
  }
  return bytes;
}

}  // namespace mekong::checkpoint
