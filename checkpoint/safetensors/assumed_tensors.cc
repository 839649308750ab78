#include "checkpoint/safetensors/assumed_tensors.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "checkpoint/encodings/encoding.h"
#include "checkpoint/encodings/scaled_encodings.h"
#include "checkpoint/safetensors/quantized_parts.h"
#include "checkpoint/tensor_table.h"
#include "parallel/planner.h"

namespace mekong::checkpoint {
namespace {

class Modules {
 public:
  // A pattern that does not compile matches nothing.
  explicit Modules(const std::vector<std::string>& modules) {
    for (std::string_view module : modules) {
      if (!absl::ConsumePrefix(&module, "re:")) {
        names_.emplace(module);
        continue;
      }
      int error;
      PCRE2_SIZE where;
      patterns_.emplace_back(
          pcre2_compile(Units(module), module.size(), PCRE2_ANCHORED, &error, &where, nullptr),
          pcre2_code_free);
    }
  }

  // Whole parts of names are compared: mlp.gate is not mlp.gate_proj.
  bool Cover(std::string_view module) const {
    for (size_t end = module.size(); end != module.npos && end > 0; end = module.rfind('.', end - 1)) {
      if (names_.contains(module.substr(0, end))) return true;
    }
    return std::ranges::any_of(patterns_, [&](const auto& pattern) {
      return pcre2_match(pattern.get(), Units(module), module.size(), 0, 0, match_.get(), nullptr) >= 0;
    });
  }

 private:
  static PCRE2_SPTR Units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

  std::set<std::string, std::less<>> names_;
  std::vector<std::shared_ptr<pcre2_code>> patterns_;
  std::shared_ptr<pcre2_match_data> match_{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
};

class Rules {
 public:
  explicit Rules(const QuantizationConfig& config) : rules_(config.rules) {
    for (const QuantizationConfig::Rule& rule : rules_) modules_.emplace_back(rule.modules);
  }

  std::optional<Scheme> For(std::string_view tensor, Parameter parameter) const {
    // Quantisers pass over these, whether or not they say so.
    if (parameter == Parameter::kGdnGates || parameter == Parameter::kMtpProjection) return std::nullopt;
    // The table, given no tensors, uses the plain prefix and Qwen3.5's names.
    const std::string module(absl::StripSuffix(tensor, ".weight"));
    const std::string names[] = {
        module, module.starts_with("model.") ? "model.language_model." + module.substr(6) : module,
        absl::StrReplaceAll(module, {{"in_proj_qkv", "in_proj_qkvz"}, {"in_proj_z", "in_proj_qkvz"}})};
    for (size_t i = 0; i < rules_.size(); ++i) {
      const auto covers = [&](const std::string& name) { return modules_[i].Cover(name); };
      if (rules_[i].modules.empty() ? parameter != Parameter::kEmbedding
                                    : std::ranges::any_of(names, covers)) {
        return rules_[i].scheme;
      }
    }
    return std::nullopt;
  }

 private:
  const std::vector<QuantizationConfig::Rule>& rules_;
  std::vector<Modules> modules_;
};

std::shared_ptr<const Encoding> EncodingOf(const Scheme& scheme) {
  ScaledLayout layout{.packing = scheme.fp8 ? Packing::kFp8 : Packing::kWords,
                      .bits = scheme.bits,
                      .group_columns = scheme.group,
                      .scales = {.type_name = "F16"}};
  if (!scheme.symmetric) layout.zeros.emplace();
  return ScaledEncoding(std::move(layout));
}

}  // namespace

absl::StatusOr<StoredTensors> AssumeTensors(const Config& config, StoredTensors known) {
  ABSL_ASSIGN_OR_RETURN(const wire::ShardPlan whole, parallel::Plan(config.shape, 1));
  const Rules rules(config.quantization);
  for (const Declaration& declaration : DeclareParameters(config.shape, whole.ranks(0), known)) {
    const bool plain = declaration.IsVector() || declaration.kind == Declaration::Kind::kPlainMatrix;
    for (const Slice& slice : declaration.slices) {
      StoredTensor& tensor = known[slice.tensor];
      if (tensor.encoding != nullptr) continue;
      const std::optional<Scheme> scheme =
          plain ? std::nullopt : rules.For(slice.tensor, declaration.parameter);
      tensor = {scheme ? TypeNameOf(*scheme) : "BF16", scheme ? EncodingOf(*scheme) : Bf16Encoding(),
                slice.shape};
    }
  }
  return known;
}

}  // namespace mekong::checkpoint
