#include "checkpoint/safetensors/quantization_config.h"

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "kernels/weight_format.h"
#include "process/file.h"

namespace mekong::checkpoint {
namespace {

using Method = QuantizationConfig::Method;

constexpr char kKey[] = "quantization_config";

// The value, if it is absent or one of `allowed`, whatever its case. The first is the default.
std::string OneOf(const JsonObject& object, std::string_view key,
                  std::initializer_list<std::string_view> allowed) {
  std::string value = absl::AsciiStrToLower(object.Text(key, *allowed.begin()));
  if (std::ranges::find(allowed, value) == allowed.end()) {
    object.Refuse(key, absl::StrCat("Mekong supports only ", absl::StrJoin(allowed, ", ")));
  }
  return value;
}

int Bits(const JsonObject& object, std::string_view key, int fallback) {
  const int bits = object.Integer(key, 1, 64, fallback);
  if (bits == 4 || bits == 8) return bits;
  object.Refuse(key, "Mekong supports only 4 and 8");
  return 8;
}

int64_t Group(const JsonObject& object, int64_t fallback, int multiple = 32) {
  const int64_t group = std::max<int64_t>(object.Integer("group_size", -1, 1 << 20, fallback), 0);
  if (group % multiple != 0)
    object.Refuse("group_size", absl::StrCat("must be -1 or a multiple of ", multiple));
  return group;
}

void Spare(std::vector<std::string> modules, QuantizationConfig& config) {
  if (!modules.empty()) config.rules.push_back({std::move(modules)});
}

QuantizationConfig ReadFp8(const JsonObject& object) {
  object.Expect("activation_scheme", R"("dynamic")");
  object.Expect("fmt", R"("e4m3")");
  object.Expect("weight_block_size", "[128, 128]");
  QuantizationConfig config{Method::kFp8};
  Spare({"lm_head"}, config);
  Spare(object.Texts("modules_to_not_convert"), config);
  config.rules.push_back({{}, Scheme{.fp8 = true, .group = kernels::kScaleBlock}});
  return config;
}

QuantizationConfig ReadGptq(const JsonObject& object) {
  QuantizationConfig config{Method::kGptq};
  const char* format = object.Has("checkpoint_format") ? "checkpoint_format" : "format";
  config.zeros_less_one = OneOf(object, format, {"gptq", "gptq_v2"}) == "gptq";
  object.Expect("pack_dtype", R"("int32")");
  object.Expect("is_marlin_format", "false");
  for (const char* key : {"adapter", "rotation"}) object.Expect(key, "null");
  const auto read = [&](const JsonObject& settings, const Scheme& usual) {
    config.may_reorder |= settings.Flag("desc_act", false);
    return Scheme{.bits = Bits(settings, "bits", usual.bits),
                  .group = Group(settings, usual.group),
                  .symmetric = settings.Flag("sym", usual.symmetric)};
  };
  const Scheme usual = read(object, {.bits = 4, .group = 128});
  config.may_reorder |= !object.Has("desc_act");
  Spare({"re:.*embed_tokens"}, config);  // which `dynamic` may name all the same
  if (!object.Flag("lm_head", false)) Spare({"lm_head"}, config);
  const JsonObject dynamic = object.Object("dynamic");
  for (const std::string& key : dynamic.Keys()) {
    if (key.starts_with("-:")) Spare({"re:" + key.substr(2)}, config);
  }
  for (const std::string& key : dynamic.Keys()) {
    if (key.starts_with("-:")) continue;
    config.rules.push_back(
        {{absl::StrCat("re:", absl::StripPrefix(key, "+:"))}, read(dynamic.Object(key), usual)});
  }
  config.rules.push_back({{}, usual});
  return config;
}

QuantizationConfig ReadAwq(const JsonObject& object) {
  OneOf(object, "version", {"gemm"});
  OneOf(object, "format", {"gemm"});
  object.Expect("bits", "4");
  object.Expect("zero_point", "true");
  QuantizationConfig config{Method::kAwq};
  std::vector<std::string> spared = {"lm_head"};
  for (const std::string& part : object.Texts("modules_to_not_convert")) spared.push_back("re:.*\\Q" + part);
  Spare(std::move(spared), config);
  config.rules.push_back({{}, Scheme{.bits = 4, .group = Group(object, 128), .symmetric = false}});
  return config;
}

Scheme ReadWeightArguments(const JsonObject& weights) {
  Scheme scheme{.fp8 = OneOf(weights, "type", {"int", "float"}) == "float",
                .bits = Bits(weights, "num_bits", 8),
                .symmetric = weights.Flag("symmetric", true)};
  const std::string strategy = scheme.fp8
                                   ? OneOf(weights, "strategy", {"group", "channel", "tensor", "block"})
                                   : OneOf(weights, "strategy", {"group", "channel", "tensor"});
  if (scheme.fp8) {
    weights.Expect("num_bits", "8");
    weights.Expect("symmetric", "true");
  }
  weights.Expect("dynamic", "false");
  weights.Expect("block_structure", "[128, 128]");
  scheme.group =
      Group(weights, strategy == "block" ? kernels::kScaleBlock : 0, scheme.fp8 ? kernels::kScaleBlock : 32);
  return scheme;
}

QuantizationConfig ReadCompressedTensors(const JsonObject& object) {
  const auto check_format = [](const JsonObject& holder) {
    OneOf(holder, "format",
          {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"});
  };
  check_format(object);
  for (const char* key : {"transform_config", "moe_sparsity_config"}) object.Expect(key, "{}");
  object.Object("sparsity_config").Expect("format", R"("dense")");
  QuantizationConfig config{.method = Method::kCompressedTensors, .may_reorder = true};
  Spare(object.Texts("ignore"), config);
  std::vector<QuantizationConfig::Rule> general;
  const JsonObject groups = object.Object("config_groups");
  for (const std::string& name : groups.Keys()) {
    const JsonObject group = groups.Object(name);
    check_format(group);
    if (!group.Has("weights")) continue;
    const Scheme scheme = ReadWeightArguments(group.Object("weights"));
    for (const std::string& target : group.Texts("targets")) {
      if (target == "Linear") {
        general.push_back({{}, scheme});
      } else {
        config.rules.push_back({{target == "Embedding" ? "re:.*embed_tokens" : target}, scheme});
      }
    }
  }
  config.rules.insert(config.rules.end(), general.begin(), general.end());
  return config;
}

}  // namespace

QuantizationConfig ReadQuantization(const JsonObject& root) {
  const JsonObject holder = root.Has(kKey) ? root : root.Object("text_config");
  if (!holder.Has(kKey)) return {};
  const JsonObject object = holder.Object(kKey);
  const std::string method = object.Text("quant_method");
  if (method == "fp8") return ReadFp8(object);
  if (method == "gptq") return ReadGptq(object);
  if (method == "awq") return ReadAwq(object);
  if (method == "compressed-tensors") return ReadCompressedTensors(object);
  object.Refuse("quant_method", "Mekong supports only fp8, gptq, awq and compressed-tensors");
  return {};
}

absl::StatusOr<QuantizationConfig> ReadQuantizationConfig(const std::filesystem::path& folder) {
  if (!process::IsNamed(folder / "config.json")) return QuantizationConfig();
  ABSL_ASSIGN_OR_RETURN(const JsonObject root, JsonObject::Read(folder / "config.json"));
  QuantizationConfig config = ReadQuantization(root);
  ABSL_RETURN_IF_ERROR(root.status());
  return config;
}

}  // namespace mekong::checkpoint
