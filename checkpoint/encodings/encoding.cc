#include "checkpoint/encodings/encoding.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "absl/status/status_macros.h"

namespace mekong::checkpoint {
namespace {

using kernels::Bf16;
using kernels::kScaleBlock;
using kernels::Matrix;

// Copying fewer unwanted bytes than this costs less than a system call that skips them.
constexpr int64_t kBytesWorthSkipping = 16 << 10;

// Subnormals, infinities and NaN too, in a form that compilers vectorise.
float FromF16(uint16_t bits) {
  const uint32_t rest = (bits & 0x7fffu) << 13;
  const uint32_t scaled = kernels::BitCast<uint32_t>(kernels::BitCast<float>(rest) * 0x1p112f);
  return kernels::BitCast<float>(scaled | (rest >= 0x0f800000 ? 0x7f800000 : 0) | (bits & 0x8000u) << 16);
}

float FromBf16(uint16_t bits) { return kernels::ToFloat(Bf16{bits}); }
float FromF32(float value) { return value; }

constexpr std::array<float, 256> kE4m3Values = [] {
  std::array<float, 256> values;
  for (int bits = 0; bits < 128; ++bits) {
    const int exponent = bits >> 3, mantissa = bits & 7;
    values[bits] = (exponent > 0 ? (8 + mantissa) << exponent : mantissa << 1) * 0x1p-10f;
    values[bits + 128] = -values[bits];
  }
  values[127] = values[255] = NAN;
  return values;
}();

template <class Element, float (*kToFloat)(Element)>
class PlainEncoding : public Encoding {
 public:
  absl::Status ReadFloats(const Region& region, Matrix<float> out) const final {
    ABSL_ASSIGN_OR_RETURN(const Matrix<const uint8_t> stored, Read(region));
    for (int row = 0; row < out.rows; ++row) {
      for (int64_t i = 0; i < out.columns; ++i) {
        out[row][i] = kToFloat(LoadUnaligned<Element>(stored[row] + i * kBytes));
      }
    }
    return absl::OkStatus();
  }

  const Encoding* Unquantized() const final { return this; }

 protected:
  static constexpr int64_t kBytes = sizeof(Element);

  static absl::StatusOr<Matrix<const uint8_t>> Read(const Region& region) {
    return region.window.Read(region.tensor, region.tensor.columns() * kBytes, region.rows,
                              {region.columns.first * kBytes, region.columns.count * kBytes});
  }
};

class StoredBf16 final : public PlainEncoding<uint16_t, FromBf16> {
 public:
  absl::Status ReadBf16(const Region& region, Matrix<Bf16> out) const override {
    const StoredTensor& tensor = region.tensor;
    const int64_t bytes = out.columns * kBytes;
    if (out.columns == tensor.columns() && out.stride == out.columns && tensor.row_order.places.empty()) {
      return tensor.file->Read(tensor.offset + region.rows.first * bytes, out.rows * bytes, out.data);
    }
    ABSL_ASSIGN_OR_RETURN(const Matrix<const uint8_t> stored, Read(region));
    for (int row = 0; row < out.rows; ++row) std::memcpy(out[row], stored[row], bytes);
    return absl::OkStatus();
  }
};

}  // namespace

void Decode(const CodedRows& coded, Matrix<float> out) {
  const kernels::WeightFormat format = coded.format;
  for (int row = 0; row < out.rows; ++row) {
    for (int first = 0; first < out.columns; first += format.group()) {
      const kernels::GroupScale scale =
          kernels::ScaleOf(format, coded.scales[row] + first / kScaleBlock * format.scale_words(),
                           first % kScaleBlock / format.group());
      const uint8_t* codes = coded.codes[row] + first;
      std::transform(codes, codes + std::min(format.group(), out.columns - first), out[row] + first,
                     [&](uint8_t code) {
                       return format.integer() ? scale(kernels::LevelOf(format.codes, code))
                                               : scale.scale * kE4m3Values[code];
                     });
    }
  }
}

bool Window::Holds(const StoredTensor& tensor, Span bytes) const {
  return file_ == tensor.file && tensor.offset + bytes.first >= held_.first &&
         tensor.offset + bytes.end() <= held_.end();
}

absl::Status Window::Hold(const StoredTensor& tensor, Span bytes) {
  if (Holds(tensor, bytes)) return absl::OkStatus();
  file_ = nullptr;
  held_ = {tensor.offset + bytes.first, bytes.count};
  data_ = memory_.Matrix<uint8_t>(1, bytes.count).data;
  ABSL_RETURN_IF_ERROR(tensor.file->Read(held_.first, held_.count, data_));
  file_ = tensor.file;
  return absl::OkStatus();
}

absl::StatusOr<Matrix<const uint8_t>> Window::Read(const StoredTensor& tensor, int64_t row_bytes, Span rows,
                                                   Span part) {
  const Span whole{rows.first * row_bytes, rows.count * row_bytes};
  if (row_bytes - part.count < kBytesWorthSkipping || Holds(tensor, whole)) {
    ABSL_RETURN_IF_ERROR(Hold(tensor, whole));
    return Matrix<const uint8_t>{data_ + (tensor.offset + whole.first + part.first - held_.first),
                                 static_cast<int>(rows.count), static_cast<int>(part.count), row_bytes};
  }
  file_ = nullptr;
  const Matrix<uint8_t> out = memory_.Matrix<uint8_t>(rows.count, part.count);
  for (int row = 0; row < out.rows; ++row) {
    ABSL_RETURN_IF_ERROR(
        tensor.file->Read(tensor.offset + whole.first + row * row_bytes + part.first, part.count, out[row]));
  }
  return Matrix<const uint8_t>(out);
}

absl::Status Encoding::ReadBf16(const Region& region, Matrix<Bf16> out) const {
  const Matrix<float> values = region.buffers.floats.Matrix<float>(out.rows, out.columns);
  ABSL_RETURN_IF_ERROR(ReadFloats(region, values));
  for (int row = 0; row < out.rows; ++row) {
    std::transform(values[row], values[row] + out.columns, out[row],
                   [](float x) { return kernels::ToBf16(x); });
  }
  return absl::OkStatus();
}

CodedRows EmptyRows(kernels::WeightFormat format, int64_t rows, int64_t columns, Scratch& codes,
                    Scratch& words) {
  const CodedRows empty{
      format, codes.Matrix<uint8_t>(rows, columns),
      words.Matrix<uint32_t>(rows, kernels::DivideUp(columns, kScaleBlock) * format.scale_words())};
  std::fill_n(empty.scales.data, rows * empty.scales.columns, 0);
  return empty;
}

absl::Status CodedEncoding::ReadFloats(const Region& region, Matrix<float> out) const {
  const int64_t first = region.columns.first / kScaleBlock * kScaleBlock;
  const int64_t end = std::min(kernels::RoundUp(region.columns.end(), kScaleBlock), region.tensor.columns());
  const Region blocks{region.tensor, region.rows, {first, end - first}, region.buffers};
  const CodedRows coded =
      EmptyRows(Format({0, kScaleBlock}), out.rows, end - first, region.buffers.codes, region.buffers.words);
  ABSL_RETURN_IF_ERROR(ReadCodes(blocks, coded));
  ABSL_RETURN_IF_ERROR(CheckScales(coded));
  std::vector<float> line(end - first);
  for (int row = 0; row < out.rows; ++row) {
    Decode({coded.format, coded.codes.Rows(row, 1), coded.scales.Rows(row, 1)},
           {line.data(), 1, coded.codes.columns});
    std::copy_n(&line[region.columns.first - first], out.columns, out[row]);
  }
  return absl::OkStatus();
}

absl::Status CheckScales(const CodedRows& rows) {
  using enum kernels::Scaling;
  const kernels::Scaling scaling = rows.format.scaling;
  const bool nested = scaling == kNested32 || scaling == kNested16 || scaling == kNestedMin32;
  const bool halves = nested || scaling == kHalf32 || scaling == kHalfMin32;
  // The exponents in a word.
  const uint32_t high = halves ? 0x7c000000 : 0x7f800000,
                 low = halves || scaling == kBfloat32 ? high >> 16 : high;
  const int step = nested ? rows.format.scale_words() : 1;
  bool finite = true;
  for (int row = 0; row < rows.scales.rows; ++row) {
    for (int i = 0; i < rows.scales.columns; i += step) {
      finite &= (rows.scales[row][i] & high) != high && (rows.scales[row][i] & low) != low;
    }
  }
  return finite ? absl::OkStatus() : absl::OutOfRangeError("is damaged: it holds values that are not finite");
}

// By hand, as the compiler's own conversion is a slow call on baseline x86.
uint16_t ToHalf(float value) {
  const float magnitude = std::abs(value);
  const uint32_t bits = kernels::BitCast<uint32_t>(magnitude), sign = std::signbit(value) ? 0x8000 : 0;
  if (!(magnitude < 65520)) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | (kernels::BitCast<uint32_t>(magnitude + 0.5f) & 0x7ff);
  return sign | (bits + 0xfff + (bits >> 13 & 1) - ((127 - 15) << 23)) >> 13;
}

std::shared_ptr<const Encoding> Bf16Encoding() {
  static const auto kShared = std::make_shared<const StoredBf16>();
  return kShared;
}

std::shared_ptr<const Encoding> F16Encoding() {
  static const auto kShared = std::make_shared<const PlainEncoding<uint16_t, FromF16>>();
  return kShared;
}

std::shared_ptr<const Encoding> F32Encoding() {
  static const auto kShared = std::make_shared<const PlainEncoding<float, FromF32>>();
  return kShared;
}

}  // namespace mekong::checkpoint
