#include "checkpoint/quantize.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "checkpoint/encodings/rounding.h"
#include "checkpoint/tensor_table.h"
#include "parallel/planner.h"
#include "process/quoted.h"

namespace mekong::checkpoint {
namespace {

using enum Parameter;
using enum kernels::Codes;
using enum kernels::Scaling;
using kernels::kBf16Format;
using kernels::kScaleBlock;
using kernels::WeightFormat;

// Ranks may cut these between any two groups. kSixBits goes only where they never cut columns.
constexpr WeightFormat kFourBits{kTable4, kHalf32}, kFiveBits{kInt5, kHalf32}, kEightBits{kInt8, kHalf32};
constexpr WeightFormat kSixBits{kInt6, kNested16};

class Rounded final : public Encoding {
 public:
  Rounded(const Encoding& source, WeightFormat format) : source_(source), format_(format) {}

  absl::Status ReadFloats(const Region& region, kernels::Matrix<float> out) const override {
    return source_.ReadFloats(region, out);
  }
  WeightFormat Format(Span) const override { return format_; }
  const Encoding* Unquantized() const override { return &source_; }

  absl::Status ReadCodes(const Region& region, const CodedRows& out) const override {
    // A few rows at a time stay in cache.
    constexpr int kRows = 32;
    for (int first = 0; first < region.rows.count; first += kRows) {
      const int count = std::min<int>(kRows, region.rows.count - first);
      const kernels::Matrix<float> values = region.buffers.floats.Matrix<float>(count, region.columns.count);
      ABSL_RETURN_IF_ERROR(ReadFloats(
          {region.tensor, {region.rows.first + first, count}, region.columns, region.buffers}, values));
      RoundRows(values, {format_, out.codes.Rows(first, count), out.scales.Rows(first, count)});
    }
    return absl::OkStatus();
  }

 private:
  const Encoding& source_;  // the plain ones last for ever
  const WeightFormat format_;
};

// Four bits for the bulk, and more where an error costs most for its bytes.
WeightFormat Int4Format(const wire::ModelShape& shape, Parameter parameter) {
  switch (parameter) {
    case kGdnGates:
      return kBf16Format;
    case kEmbedding:
      return shape.tied_embeddings() ? kSixBits : kFiveBits;
    case kOutputHead:
      return kSixBits;
    case kExpertsUp:
    case kExpertsDown:
      return kFourBits;
    case kFfnUp:
      return shape.has_experts() ? kFiveBits : kFourBits;
    default:
      return kFiveBits;
  }
}

// Int8 stands in where a rank might hold part of a block, and in the tables of tokens.
WeightFormat Fp8Format(const wire::ModelShape& shape, const Declaration& whole) {
  if (whole.parameter == kGdnGates) return kBf16Format;
  const int64_t cut = whole.parameter == kAttentionOut ? shape.attention().head_size() : whole.columns.count;
  const bool tokens = whole.parameter == kEmbedding || whole.parameter == kOutputHead;
  return cut % kScaleBlock == 0 && !tokens ? kernels::kFp8Format : kEightBits;
}

WeightFormat FormatFor(const wire::ModelShape& shape, std::string_view mode, const Declaration& whole) {
  if (whole.IsVector() || whole.kind == Declaration::Kind::kPlainMatrix) return kBf16Format;
  return mode == "int4"  ? Int4Format(shape, whole.parameter)
         : mode == "fp8" ? Fp8Format(shape, whole)
                         : kEightBits;
}

}  // namespace

absl::Status Quantize(const wire::ModelShape& shape, std::string_view mode, StoredTensors& stored) {
  if (mode.empty()) return absl::OkStatus();
  if (std::ranges::find(kQuantizeModes, mode) == kQuantizeModes.end()) {
    return absl::InvalidArgumentError("--quantize has no mode " + process::Quoted(mode));
  }
  ABSL_ASSIGN_OR_RETURN(const wire::ShardPlan whole, parallel::Plan(shape, 1));
  for (const Declaration& declaration : DeclareParameters(shape, whole.ranks(0), stored)) {
    const WeightFormat format = FormatFor(shape, mode, declaration);
    if (format == kBf16Format) continue;
    for (const Slice& slice : declaration.slices) {
      StoredTensor& tensor = stored.at(slice.tensor);
      const Encoding* source = tensor.encoding->Unquantized();
      if (source == nullptr) continue;
      tensor.encoding = std::make_shared<const Rounded>(*source, format);
      tensor.type_name = mode;
    }
  }
  return absl::OkStatus();
}

}  // namespace mekong::checkpoint
