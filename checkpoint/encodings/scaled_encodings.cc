#include "checkpoint/encodings/scaled_encodings.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "checkpoint/encodings/encoding.h"

namespace mekong::checkpoint {
namespace {

using enum kernels::Scaling;
using kernels::DivideUp;
using kernels::kScaleBlock;
using kernels::Matrix;
using kernels::WeightFormat;

using Bytes = Matrix<const uint8_t>;

constexpr int kWordBytes = 4;

// The items of `size` that a span touches.
Span Covering(Span span, int64_t size) {
  return {span.first / size, DivideUp(span.end(), size) - span.first / size};
}

// Where a row lies in a word of AWQ.
int AwqShift(int64_t row) { return (row % 8 / 2 + row % 2 * 4) * 4; }

void Unpack(const uint8_t* __restrict from, int bits, int64_t count, uint8_t* __restrict codes) {
  if (bits == 8) {
    std::memcpy(codes, from, count);
    return;
  }
  for (int64_t i = 0; i < count / 2; ++i) {
    codes[2 * i] = from[i] & 15;
    codes[2 * i + 1] = from[i] >> 4;
  }
}

// Of the words in `columns`, a cache line of each row at a time.
Matrix<uint32_t> Transpose(Bytes words, Span columns, Scratch& memory) {
  constexpr int kLine = 16;
  // The odd stride keeps the rows out of each other's cache sets.
  const Matrix<uint32_t> out = memory.Matrix<uint32_t>(columns.count, words.rows + kLine);
  for (int first = 0; first < out.rows; first += kLine) {
    const int end = std::min(first + kLine, out.rows);
    for (int row = 0; row < words.rows; ++row) {
      for (int i = first; i < end; ++i)
        out[i][row] = LoadUnaligned<uint32_t>(words[row] + (columns.first + i) * kWordBytes);
    }
  }
  return out;
}

class Scaled final : public CodedEncoding {
 public:
  explicit Scaled(ScaledLayout layout) : layout_(std::move(layout)) {}

  bool transposed() const override {
    return layout_.packing == Packing::kGptq || layout_.packing == Packing::kAwq;
  }

  WeightFormat Format(Span columns) const override {
    const bool whole_blocks = layout_.group_columns == 0 ||
                              (layout_.group_columns % kScaleBlock == 0 && columns.first % kScaleBlock == 0);
    if (layout_.packing == Packing::kFp8) {
      return whole_blocks && columns.count % kScaleBlock == 0 ? kernels::kFp8Format : kernels::kBf16Format;
    }
    const kernels::Codes codes = layout_.bits == 4 ? kernels::Codes::kInt4 : kernels::Codes::kInt8;
    if (whole_blocks) return {codes, kZeroPoint128};
    if (!layout_.zeros && layout_.scales.type_name == "F16") return {codes, kHalf32};
    if (!layout_.zeros && layout_.scales.type_name == "BF16" && layout_.bits == 4) return {codes, kBfloat32};
    return {codes, kZeroPoint32};
  }

  absl::Status ReadCodes(const Region& region, const CodedRows& out) const override {
    ABSL_RETURN_IF_ERROR(transposed() ? ReadTransposed(region, out.codes) : ReadRows(region, out.codes));
    return ReadScales(region, out);
  }

 private:
  int PerWord() const { return 32 / layout_.bits; }

  absl::Status ReadRows(const Region& region, Matrix<uint8_t> codes) const {
    const int bits = layout_.bits;
    ABSL_ASSIGN_OR_RETURN(
        const Bytes stored,
        region.window.Read(region.tensor, region.tensor.columns() * bits / 8, region.rows,
                           {region.columns.first * bits / 8, region.columns.count * bits / 8}));
    for (int row = 0; row < codes.rows; ++row) {
      Unpack(stored[row], bits, codes.columns, codes[row]);
      if (layout_.packing != Packing::kBytes) continue;
      std::transform(codes[row], codes[row] + codes.columns, codes[row],
                     [](uint8_t code) { return code ^ 0x80; });
    }
    return absl::OkStatus();
  }

  // The window keeps these columns of all rows for the next call.
  absl::Status ReadTransposed(const Region& region, Matrix<uint8_t> codes) const {
    const bool awq = layout_.packing == Packing::kAwq;
    const int rows_per_word = awq ? PerWord() : 1, columns_per_word = awq ? 1 : PerWord();
    const int64_t line_bytes = region.tensor.rows() / rows_per_word * kWordBytes;
    ABSL_ASSIGN_OR_RETURN(const Bytes stored,
                          region.window.Read(region.tensor, line_bytes,
                                             Covering(region.columns, columns_per_word), {0, line_bytes}));
    const Span own = Covering(region.rows, rows_per_word);
    const Matrix<uint32_t> words = Transpose(stored, own, region.buffers.transposed);
    for (int row = 0; row < codes.rows; ++row) {
      const uint32_t* line = words[(region.rows.first + row) / rows_per_word - own.first];
      if (awq) {
        const int shift = AwqShift(region.rows.first + row);
        std::transform(line, line + codes.columns, codes[row],
                       [shift](uint32_t word) { return word >> shift & 15; });
      } else {
        Unpack(reinterpret_cast<const uint8_t*>(line), layout_.bits, codes.columns, codes[row]);
      }
    }
    return absl::OkStatus();
  }

  // Which row of scales a row has. In a stack of experts, each starts a new one.
  int64_t ScaleRow(const StoredTensor& tensor, int64_t row) const {
    const int64_t height = tensor.shape[tensor.shape.size() - 2], size = layout_.group_rows;
    return size == 0 ? 0 : row / height * DivideUp(height, size) + row % height / size;
  }

  int Zero(const uint8_t* zeros, int64_t row, int64_t group) const {
    if (zeros == nullptr) return 1 << (layout_.bits - 1);
    const int64_t width = layout_.zeros->columns();
    if (layout_.packing == Packing::kBytes)
      return zeros[(layout_.group_rows == 0 ? 0 : row) * width + group] ^ 0x80;
    const int64_t index = transposed() ? group * width + row / PerWord() : row / PerWord() * width + group;
    const uint32_t mask = (1 << layout_.bits) - 1;
    // Writers subtract from the whole word, so a zero of 0 has borrowed from its neighbour.
    const uint32_t word =
        LoadUnaligned<uint32_t>(zeros + index * kWordBytes) + (layout_.zeros_less_one ? ~0u / mask : 0);
    return word >> (layout_.packing == Packing::kAwq ? AwqShift(row) : row % PerWord() * layout_.bits) & mask;
  }

  absl::Status ReadScales(const Region& region, const CodedRows& out) const {
    const int64_t group_columns = layout_.group_columns > 0 ? layout_.group_columns : region.tensor.columns();
    const Span groups = Covering(region.columns, group_columns);
    const int64_t top = ScaleRow(region.tensor, region.rows.first);
    const Span rows{top, ScaleRow(region.tensor, region.rows.end() - 1) + 1 - top};
    const Region part{layout_.scales, transposed() ? groups : rows, transposed() ? rows : groups,
                      region.buffers, region.buffers.scales};
    if (transposed()) {
      ABSL_RETURN_IF_ERROR(part.window.Hold(layout_.scales, {0, layout_.scales.bytes}));
    }
    const Matrix<float> scales =
        region.buffers.scale_values.Matrix<float>(part.rows.count, part.columns.count);
    ABSL_RETURN_IF_ERROR(layout_.scales.encoding->ReadFloats(part, scales));
    Bytes zeros;
    if (layout_.zeros) {
      const int64_t bytes = layout_.zeros->bytes;
      ABSL_ASSIGN_OR_RETURN(zeros, region.buffers.zeros.Read(*layout_.zeros, bytes, {0, 1}, {0, bytes}));
    }

    for (int row = 0; row < out.scales.rows; ++row) {
      const int scale_row = ScaleRow(region.tensor, region.rows.first + row) - top;
      for (int i = 0; i * out.format.group() < region.columns.count; ++i) {
        const int group = (region.columns.first + i * out.format.group()) / group_columns;
        const float scale =
            transposed() ? scales[group - groups.first][scale_row] : scales[scale_row][group - groups.first];
        if (out.format.scaling == kFloat128) {
          out.scales[row][i] = kernels::BitCast<uint32_t>(scale);
        } else if (out.format.scaling == kHalf32 || out.format.scaling == kBfloat32) {
          SetHalf(out.scales[row], i,
                  out.format.scaling == kHalf32 ? ToHalf(scale) : kernels::ToBf16(scale).bits);
        } else {
          out.scales[row][i] = ZeroPointWord(scale, Zero(zeros.data, region.rows.first + row, group));
        }
      }
    }
    return absl::OkStatus();
  }

  const ScaledLayout layout_;
};

}  // namespace

std::shared_ptr<const Encoding> ScaledEncoding(ScaledLayout layout) {
  return std::make_shared<const Scaled>(std::move(layout));
}

}  // namespace mekong::checkpoint
