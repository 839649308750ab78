#include "checkpoint/safetensors/quantized_parts.h"

#include <algorithm>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "checkpoint/encodings/scaled_encodings.h"
#include "kernels/weight_format.h"
#include "process/quoted.h"

namespace mekong::checkpoint {
namespace {

using process::Quoted;

using kernels::DivideUp;
using kernels::kScaleBlock;
using Method = QuantizationConfig::Method;
using Shape = std::vector<int64_t>;

// Activations and the cache are never rounded by a stored scale, so these have no use.
constexpr const char* kUnusedParts[] = {
    ".input_scale", ".input_zero_point", ".output_scale", ".output_zero_point",
    ".q_scale",     ".k_scale",          ".v_scale"};

struct Part {
  std::string name;
  StoredTensor tensor;

  absl::Status Error(std::string_view problem) const { return TensorError(name, tensor, problem); }

  absl::Status BadShape(std::string_view rule) const {
    return Error(absl::StrCat("has shape [", absl::StrJoin(tensor.shape, ", "), "], but ", rule));
  }

  // No type stands for any float type.
  absl::Status ExpectType(std::string_view type) const {
    if (type.empty() ? tensor.encoding != nullptr : tensor.type_name == type) return absl::OkStatus();
    return Error(absl::StrCat("has type ", Quoted(tensor.type_name), ", but must be ",
                              type.empty() ? "BF16, F16 or F32" : type));
  }

  absl::Status ExpectMatrix(std::string_view type) const {
    ABSL_RETURN_IF_ERROR(ExpectType(type));
    return tensor.shape.size() == 2 && tensor.bytes > 0 ? absl::OkStatus() : BadShape("must be a matrix");
  }

  absl::Status Expect(std::string_view type, const Shape& shape) const {
    ABSL_RETURN_IF_ERROR(ExpectType(type));
    if (tensor.shape == shape) return absl::OkStatus();
    return BadShape(absl::StrCat("its weight implies [", absl::StrJoin(shape, ", "), "]"));
  }

  absl::StatusOr<std::vector<int64_t>> ReadIntegers(int64_t count) const {
    const bool wide = tensor.type_name == "I64";
    ABSL_RETURN_IF_ERROR(Expect(wide ? "I64" : "I32", {count}));
    std::vector<int32_t> words(count << wide);
    ABSL_RETURN_IF_ERROR(tensor.file->Read(tensor.offset, tensor.bytes, words.data()));
    std::vector<int64_t> values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = words[i << wide];
    return values;
  }
};

class Joiner {
 public:
  Joiner(const QuantizationConfig& config, StoredTensors& tensors) : config_(config), tensors_(tensors) {
    for (const QuantizationConfig::Rule& rule : config.rules) {
      if (!rule.scheme) continue;
      groups_.insert(rule.scheme->group);
      if (!rule.scheme->fp8) bits_.insert(rule.scheme->bits);
      (rule.scheme->symmetric ? any_symmetric_ : any_asymmetric_) = true;
    }
  }

  bool HoldsCodes(std::string_view name, const StoredTensor& tensor) const {
    if (config_.method == Method::kGptq || config_.method == Method::kAwq) return name.ends_with(".qweight");
    return tensor.type_name == "F8_E4M3" ||
           (config_.method == Method::kCompressedTensors &&
            (name.ends_with(".weight_packed") || (name.ends_with(".weight") && tensor.type_name == "I8")));
  }

  void Join(const std::string& codes_name) {
    const std::optional<Part> codes = Take(codes_name);
    if (!codes) return;  // it was another's scales
    const bool transposed = codes_name.ends_with(".qweight");
    const std::string name = transposed ? absl::StrCat(absl::StripSuffix(codes_name, "qweight"), "weight")
                                        : std::string(absl::StripSuffix(codes_name, "_packed"));
    StoredTensor weight = codes->tensor;
    weight.stored_name = codes_name;
    absl::StatusOr<ScaledLayout> layout =
        transposed ? Transposed(*codes, weight.shape) : ByRows(name, *codes, weight.shape);
    if (layout.ok() && layout->packing != Packing::kFp8 && weight.columns() % 32 != 0) {
      layout = codes->Error("must have a multiple of 32 columns");
    }
    if (layout.ok()) {
      weight.type_name = TypeNameOf({.fp8 = layout->packing == Packing::kFp8, .bits = layout->bits});
      weight.encoding = ScaledEncoding(*std::move(layout));
    } else {
      weight.flaw = layout.status();
    }
    if (const auto [place, added] = tensors_.emplace(name, std::move(weight)); !added) {
      place->second.flaw = codes->Error(absl::StrCat("is also stored as ", Quoted(name)));
    }
  }

 private:
  std::optional<Part> Take(const std::string& name) {
    auto node = tensors_.extract(name);
    if (node.empty()) return std::nullopt;
    return Part{name, std::move(node.mapped())};
  }

  absl::StatusOr<Part> Need(const Part& codes, const std::string& name, std::string_view what) {
    std::optional<Part> part = Take(name);
    if (!part) return codes.Error(absl::StrCat("is quantised, but has no ", what, " in ", Quoted(name)));
    return *std::move(part);
  }

  // Of the config's sizes, the one that cuts `columns` into `count` groups: evenly, if several do.
  absl::StatusOr<int64_t> GroupSize(const Part& scales, int64_t columns, int64_t count) const {
    if (count == 1) return 0;
    if (count > 0 && columns % count == 0 && groups_.contains(columns / count)) return columns / count;
    for (const int64_t size : groups_) {
      if (size > 0 && DivideUp(columns, size) == count) return size;
    }
    return scales.BadShape(absl::StrCat("no group_size in config.json gives that for ", columns, " columns"));
  }

  absl::Status CheckInOrder(const std::optional<Part>& index, int64_t columns, int64_t group) const {
    if (!index) return absl::OkStatus();
    // Each costs a seek, so a layer's first expert speaks for the rest where the config promises order.
    if (!config_.may_reorder && absl::StrContains(index->name, ".experts.") &&
        !absl::StrContains(index->name, ".experts.0.")) {
      return absl::OkStatus();
    }
    ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> groups, index->ReadIntegers(columns));
    for (int64_t column = 0; column < columns; ++column) {
      if (groups[column] == (group > 0 ? column / group : 0)) continue;
      return index->Error(
          "groups columns out of order (desc_act, or actorder), which Mekong does not support");
    }
    return absl::OkStatus();
  }

  // GPTQ and AWQ.
  absl::StatusOr<ScaledLayout> Transposed(const Part& codes, Shape& shape) {
    const std::string module(absl::StripSuffix(codes.name, "qweight"));
    const std::optional<Part> index = Take(module + "g_idx");
    ABSL_ASSIGN_OR_RETURN(const Part scales, Need(codes, module + "scales", "scales"));
    ABSL_ASSIGN_OR_RETURN(const Part zeros, Need(codes, module + "qzeros", "zeros"));
    ABSL_RETURN_IF_ERROR(codes.ExpectMatrix("I32"));
    ABSL_RETURN_IF_ERROR(scales.ExpectMatrix(""));
    const bool awq = config_.method == Method::kAwq;
    const int64_t rows = shape[1] * (awq ? 8 : 1), groups = scales.tensor.shape[0];
    ScaledLayout layout{.packing = awq ? Packing::kAwq : Packing::kGptq,
                        .bits = bits_.size() == 1                    ? *bits_.begin()
                                : zeros.tensor.columns() * 4 == rows ? 8
                                                                     : 4,
                        .scales = scales.tensor,
                        .zeros_less_one = config_.zeros_less_one};
    const int per_word = 32 / layout.bits;
    shape = {rows, shape[0] * (awq ? 1 : per_word)};
    ABSL_RETURN_IF_ERROR(scales.Expect("", {groups, rows}));
    ABSL_RETURN_IF_ERROR(zeros.Expect("I32", {groups, DivideUp(rows, per_word)}));
    if (any_asymmetric_) layout.zeros = zeros.tensor;
    ABSL_ASSIGN_OR_RETURN(layout.group_columns, GroupSize(scales, shape[1], groups));
    ABSL_RETURN_IF_ERROR(CheckInOrder(index, shape[1], layout.group_columns));
    return layout;
  }

  // FP8 as Qwen publishes it.
  static absl::StatusOr<ScaledLayout> Fp8Blocks(const Part& codes, const Part& scales) {
    Shape shape = codes.tensor.shape;
    if (shape.size() != 2 && shape.size() != 3) return codes.BadShape("only matrices may be FP8");
    for (auto size = shape.end() - 2; size != shape.end(); ++size) *size = DivideUp(*size, kScaleBlock);
    ABSL_RETURN_IF_ERROR(scales.Expect("", shape));
    return ScaledLayout{Packing::kFp8, 8, kScaleBlock, kScaleBlock, scales.tensor};
  }

  // The bits of packed words, which only the config or the stored shape can tell.
  absl::StatusOr<int> PackedBits(const Part& codes, const std::string& name) {
    ABSL_ASSIGN_OR_RETURN(const Part stored, Need(codes, name + "_shape", "shape"));
    if (bits_.size() == 1) return *bits_.begin();
    ABSL_ASSIGN_OR_RETURN(const Shape shape, stored.ReadIntegers(2));
    return shape[1] == codes.tensor.columns() * 4 ? 8 : 4;
  }

  absl::StatusOr<ScaledLayout> ByRows(const std::string& name, const Part& codes, Shape& shape) {
    const bool fp8 = codes.tensor.type_name == "F8_E4M3", packed = codes.name != name;
    if (fp8 && !packed && !tensors_.contains(name + "_scale")) {
      ABSL_ASSIGN_OR_RETURN(const Part scales, Need(codes, name + "_scale_inv", "scales"));
      return Fp8Blocks(codes, scales);
    }
    const std::optional<Part> zeros = Take(name + "_zero_point"), index = Take(name + "_g_idx");
    ABSL_ASSIGN_OR_RETURN(const Part scales, Need(codes, name + "_scale", "scales"));
    ABSL_RETURN_IF_ERROR(codes.ExpectMatrix(packed ? "I32" : codes.tensor.type_name));
    ScaledLayout layout{.packing = packed ? Packing::kWords
                                   : fp8  ? Packing::kFp8
                                          : Packing::kBytes,
                        .scales = scales.tensor};
    if (packed) {
      ABSL_ASSIGN_OR_RETURN(layout.bits, PackedBits(codes, name));
      shape[1] *= 32 / layout.bits;
    }
    const int64_t groups = scales.tensor.columns();
    ABSL_ASSIGN_OR_RETURN(layout.group_columns, GroupSize(scales, shape[1], groups));
    if (scales.tensor.rows() == 1 && groups == 1) {
      layout.group_rows = 0;
      ABSL_RETURN_IF_ERROR(scales.ExpectType(""));
    } else if (fp8 && scales.tensor.rows() != shape[0]) {
      return Fp8Blocks(codes, scales);
    } else {
      ABSL_RETURN_IF_ERROR(scales.Expect("", {shape[0], groups}));
    }
    ABSL_RETURN_IF_ERROR(CheckInOrder(index, shape[1], layout.group_columns));
    if (fp8 && layout.group_columns % kScaleBlock != 0)
      return scales.BadShape("FP8 takes groups of 128 columns");
    if (fp8 || !any_asymmetric_ || (!zeros && any_symmetric_)) return layout;
    if (!zeros)
      return codes.Error(absl::StrCat("is asymmetric, but has no zeros in ", Quoted(name + "_zero_point")));
    ABSL_RETURN_IF_ERROR(packed ? zeros->Expect("I32", {DivideUp(shape[0], 32 / layout.bits), groups})
                                : zeros->Expect("I8", scales.tensor.shape));
    layout.zeros = zeros->tensor;
    return layout;
  }

  const QuantizationConfig& config_;
  StoredTensors& tensors_;
  // Of all the config's schemes.
  std::set<int64_t> groups_;
  std::set<int> bits_;
  bool any_symmetric_ = false;
  bool any_asymmetric_ = false;
};

}  // namespace

void JoinQuantizedParts(const QuantizationConfig& config, StoredTensors& tensors) {
  Joiner joiner(config, tensors);
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors) {
    if (joiner.HoldsCodes(name, tensor)) names.push_back(name);
  }
  for (const std::string& name : names) joiner.Join(name);
  if (config.method != Method::kCompressedTensors) return;
  std::erase_if(tensors, [](const auto& entry) {
    return std::ranges::any_of(kUnusedParts, [&](const char* part) { return entry.first.ends_with(part); });
  });
}

std::string TypeNameOf(const Scheme& scheme) { return scheme.fp8 ? "FP8" : absl::StrCat("int", scheme.bits); }

}  // namespace mekong::checkpoint
