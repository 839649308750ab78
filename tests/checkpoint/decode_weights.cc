// decode_weights MODEL RANKS QUANTIZE OUT: writes, as fp32 safetensors, the values that the ranks' devices
// would be given. It prints each matrix's name and the bits of its widest format.
#include <algorithm>
#include <fstream>
#include <iostream>

#include "absl/log/check.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/encodings/tensor_reader.h"
#include "checkpoint/quantize.h"
#include "checkpoint/weight_bytes.h"
#include "parallel/planner.h"

namespace mekong::checkpoint {
namespace {

struct Decoded {
  std::vector<float> values;
  int bits = 0;
};

void DecodeRows(const kernels::WeightRows& rows, const kernels::WeightShape& shape,
                kernels::Matrix<float> out) {
  if (shape.format != kernels::kBf16Format) {
    auto* codes = static_cast<uint8_t*>(const_cast<void*>(rows.values));
    return Decode({shape.format,
                   {codes, out.rows, out.columns, out.columns},
                   {const_cast<uint32_t*>(rows.scales), out.rows, shape.scale_words(), shape.scale_words()}},
                  out);
  }
  for (int row = 0; row < out.rows; ++row) {
    const auto* values = static_cast<const kernels::Bf16*>(rows.values) + int64_t{row} * out.columns;
    std::transform(values, values + out.columns, out[row], kernels::ToFloat);
  }
}

void DecodePiece(const Piece& piece, Span columns, const StoredTensors& stored,
                 std::map<std::string, Decoded>& all) {
  constexpr int64_t kRows = 44;  // so that reads start inside words and runs
  TensorReader reader;
  for (const Slice& slice : piece.slices) {
    const StoredTensor& tensor = stored.at(slice.tensor);
    Decoded& decoded = all[slice.tensor];
    decoded.values.resize(tensor.rows() * tensor.columns());
    decoded.bits = std::max(decoded.bits, piece.shape.format.bits());
    const kernels::Matrix<float> whole{.data = decoded.values.data(), .stride = tensor.columns()};
    for (int64_t first = slice.rows.first; first < slice.rows.end(); first += kRows) {
      const Span rows{first, std::min(kRows, slice.rows.end() - first)};
      DecodeRows(reader.Rows(tensor, rows, columns, piece.shape.format).value(), piece.shape,
                 whole.Rows(first, rows.count).Columns(columns.first, columns.count));
    }
  }
}

void Write(const StoredTensors& stored, const std::map<std::string, Decoded>& all, const char* path) {
  std::vector<std::string> entries;
  int64_t end = 0;
  for (const auto& [name, decoded] : all) {
    const int64_t start = std::exchange(end, end + decoded.values.size() * sizeof(float));
    entries.push_back(absl::StrFormat(R"("%s": {"dtype": "F32", "shape": [%s], "data_offsets": [%d, %d]})",
                                      name, absl::StrJoin(stored.at(name).shape, ", "), start, end));
    std::cout << name << ' ' << decoded.bits << '\n';
  }
  std::string header = "{" + absl::StrJoin(entries, ", ") + "}";
  header.resize(kernels::RoundUp(header.size(), 8), ' ');
  const uint64_t length = header.size();
  std::ofstream out(path);
  out.write(reinterpret_cast<const char*>(&length), sizeof(length)) << header;
  for (const auto& [name, decoded] : all) {
    out.write(reinterpret_cast<const char*>(decoded.values.data()), decoded.values.size() * sizeof(float));
  }
}

void Main(const std::filesystem::path& model, int ranks, const char* quantize, const char* out) {
  const wire::ModelShape shape = Open(model).value().shape;
  StoredTensors stored = OpenTensors(model).value();
  CHECK_OK(Quantize(shape, quantize, stored));
  const wire::ShardPlan plan = parallel::Plan(shape, ranks).value();
  std::map<std::string, Decoded> all;
  for (const wire::Shard& shard : plan.ranks()) {
    for (const Declaration& declaration : DeclareParameters(shape, shard, stored)) {
      if (declaration.IsVector() || declaration.kind == Declaration::Kind::kPlainMatrix) continue;
      for (const Piece& piece : PiecesOf(declaration, stored)) {
        if (declaration.columns.count > 0) DecodePiece(piece, declaration.columns, stored, all);
      }
    }
  }
  Write(stored, all, out);
}

}  // namespace
}  // namespace mekong::checkpoint

int main(int argc, char** argv) {
  CHECK_EQ(argc, 5);
  mekong::checkpoint::Main(argv[1], std::stoi(argv[2]), argv[3], argv[4]);
}
