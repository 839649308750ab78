#include "checkpoint/config.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "checkpoint/json_file.h"
#include "checkpoint/rope.h"
#include "kernels/cache_layout.h"
#include "kernels/experts.h"
#include "process/quoted.h"

namespace mekong::checkpoint {
namespace {

using wire::ModelShape;

constexpr int kMaxLayers = 256;
constexpr int kMaxHeads = 512;
constexpr int kMaxHiddenSize = kernels::kStateBlockBytes / sizeof(kernels::Bf16);
constexpr int kMaxFfnWidth = 1 << 18;
constexpr int kMaxVocabulary = 1 << 20;

struct Family {
  std::string_view model_type;
  bool hybrid;  // GDN layers, gated attention, zero-centred norms and partial RoPE
  bool experts;
  bool qk_norm;
};

constexpr Family kFamilies[] = {
    {"qwen3_5", true, false, true},    {"qwen3_5_text", true, false, true},
    {"qwen3_5_moe", true, true, true}, {"qwen3_5_moe_text", true, true, true},
    {"qwen3_next", true, true, true},  {"qwen3", false, false, true},
    {"llama", false, false, false},
};

absl::StatusOr<Family> ReadFamily(const JsonObject& root) {
  const auto* family = std::ranges::find(kFamilies, root.Text("model_type"), &Family::model_type);
  if (family == std::end(kFamilies)) {
    const auto name = [](std::string* out, const Family& known) { out->append(known.model_type); };
    root.Refuse("model_type", absl::StrCat("Mekong supports only ", absl::StrJoin(kFamilies, ", ", name)));
  }
  for (const std::string& name : root.Texts("architectures")) {
    if (!name.ends_with("ForCausalLM") && !name.ends_with("ForConditionalGeneration")) {
      root.Refuse("architectures", "Mekong supports only models that generate text");
    }
  }
  ABSL_RETURN_IF_ERROR(root.status());
  return *family;
}

void RefuseVariants(const JsonObject& text, const Family& family) {
  for (const char* key : {"attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved",
                          "mtp_use_dedicated_embeddings"}) {
    text.Expect(key, "false");
  }
  for (const char* key : {"hidden_act", "output_gate_type"}) {
    if (text.Text(key, "") != "swish") text.Expect(key, R"("silu")");
  }
  text.Expect("attn_output_gate", family.hybrid ? "true" : "false");
  text.Expect("is_causal", "true");
  text.Expect("dual_chunk_attention_config", "null");
  text.Expect("mlp_only_layers", "[]");
  text.Expect("decoder_sparse_step", "1");
}

int Width(const JsonObject& text, std::string_view key, int max) {
  const int width = text.Integer(key, 64, max);
  if (width % 64 != 0) text.Refuse(key, "must be a multiple of 64");
  return width;
}

void ReadLayers(const JsonObject& text, const Family& family, ModelShape& shape) {
  const int layers = text.Integer("num_hidden_layers", 1, kMaxLayers);
  if (text.Has("layer_types")) {
    for (const std::string& type : text.Texts("layer_types")) {
      const bool gdn = family.hybrid && type == "linear_attention";
      if (!gdn && type != "full_attention") {
        text.Refuse("layer_types", absl::StrCat("Mekong does not support ", process::Quoted(type), " here"));
      }
      shape.add_layers(gdn ? ModelShape::GATED_DELTA : ModelShape::ATTENTION);
    }
    if (shape.layers_size() != layers)
      text.Refuse("layer_types", absl::StrCat("must list ", layers, " layers"));
  } else {
    const int interval = family.hybrid ? text.Integer("full_attention_interval", 1, kMaxLayers, 4) : 1;
    for (int layer = 1; layer <= layers; ++layer) {
      shape.add_layers(layer % interval == 0 ? ModelShape::ATTENTION : ModelShape::GATED_DELTA);
    }
  }
  if (std::ranges::count(shape.layers(), ModelShape::ATTENTION) == 0) {
    text.Refuse("num_hidden_layers", "one layer at least must be full_attention");
  }
}

ModelShape::Attention ReadAttention(const JsonObject& text, const Family& family, int hidden_size) {
  const int heads = text.Integer("num_attention_heads", 1, kMaxHeads);
  const int kv_heads = text.Integer("num_key_value_heads", 1, kMaxHeads, heads);
  if (heads % kv_heads != 0) text.Refuse("num_key_value_heads", "must divide num_attention_heads");
  const int usual_size = family.hybrid ? 256 : family.qk_norm ? 128 : hidden_size / heads;
  const int size = text.Integer("head_dim", 1, kMaxHiddenSize, usual_size);
  if (size != 64 && size != 128 && size != 256) {
    text.Refuse("head_dim", absl::StrCat("Mekong supports heads of 64, 128 and 256, and these are ", size));
  }
  ModelShape::Attention attention;
  attention.set_query_heads(heads);
  attention.set_kv_heads(kv_heads);
  attention.set_head_size(size);
  attention.set_output_gate(family.hybrid);
  attention.set_qk_norm(family.qk_norm);
  return attention;
}

ModelShape::GatedDelta ReadGatedDelta(const JsonObject& text) {
  text.Expect("linear_key_head_dim", absl::StrCat(kernels::kGdnHeadSize));
  text.Expect("linear_value_head_dim", absl::StrCat(kernels::kGdnHeadSize));
  text.Expect("linear_conv_kernel_dim", absl::StrCat(kernels::kConvTaps));
  ModelShape::GatedDelta gdn;
  gdn.set_key_heads(text.Integer("linear_num_key_heads", 1, kMaxHeads));
  gdn.set_value_heads(text.Integer("linear_num_value_heads", 1, kMaxHeads));
  if (gdn.value_heads() % gdn.key_heads() != 0) {
    text.Refuse("linear_num_key_heads", "must divide linear_num_value_heads");
  }
  return gdn;
}

ModelShape::Experts ReadExperts(const JsonObject& text, const Family& family) {
  if (family.model_type != "qwen3_next") text.Expect("norm_topk_prob", "true");
  ModelShape::Experts experts;
  experts.set_count(text.Integer("num_experts", 1, kernels::kMaxExperts));
  experts.set_per_token(
      text.Integer("num_experts_per_tok", 1, std::min(experts.count(), kernels::kMaxExpertsPerToken)));
  experts.set_width(Width(text, "moe_intermediate_size", kMaxFfnWidth));
  experts.set_renormalize(text.Flag("norm_topk_prob", true));
  return experts;
}

ModelShape ReadShape(const JsonObject& root, const JsonObject& text, const Family& family) {
  ModelShape shape;
  shape.set_hidden_size(Width(text, "hidden_size", kMaxHiddenSize));
  shape.set_vocab_size(text.Integer("vocab_size", 1, kMaxVocabulary));
  shape.set_max_positions(text.Integer("max_position_embeddings", 2, kMaxPositions));
  ReadLayers(text, family, shape);
  *shape.mutable_attention() = ReadAttention(text, family, shape.hidden_size());
  if (family.hybrid) *shape.mutable_gated_delta() = ReadGatedDelta(text);
  if (family.experts) *shape.mutable_experts() = ReadExperts(text, family);
  shape.set_ffn_width(
      Width(text, family.experts ? "shared_expert_intermediate_size" : "intermediate_size", kMaxFfnWidth));
  shape.set_norm_epsilon(text.Number("rms_norm_eps", 1e-20, 1, 1e-6));
  shape.set_zero_centered_norms(family.hybrid);
  shape.set_tied_embeddings(root.Flag("tie_word_embeddings", text.Flag("tie_word_embeddings", false)));
  // Qwen3-Next has an MTP head and no key for it.
  shape.set_mtp(text.Integer("mtp_num_hidden_layers", 0, 1, family.model_type == "qwen3_next") > 0);
  return shape;
}

}  // namespace

absl::StatusOr<Config> ReadConfig(const Location& location, std::string_view rope_scaling) {
  ABSL_ASSIGN_OR_RETURN(const JsonObject root, ReadSettings(location, "config.json"));
  return ParseConfig(root, rope_scaling);
}

absl::StatusOr<Config> ParseConfig(const JsonObject& root, std::string_view rope_scaling) {
  ABSL_ASSIGN_OR_RETURN(const Family family, ReadFamily(root));
  const JsonObject text = root.Has("text_config") ? root.Object("text_config") : root;

  RefuseVariants(text, family);
  Config config{.model_type = std::string(family.model_type), .shape = ReadShape(root, text, family)};
  config.quantization = ReadQuantization(root);
  ABSL_RETURN_IF_ERROR(root.status());

  ABSL_ASSIGN_OR_RETURN(const JsonObject requested,
                        JsonObject::Parse(rope_scaling.empty() ? "{}" : rope_scaling, "--rope-scaling"));
  // Users of other servers add rope_scaling at the top of config.json, whatever its shape.
  ReadRope(
      {requested, root.Object("rope_scaling"), text.Object("rope_scaling"), text.Object("rope_parameters")},
      text, family.hybrid, config.shape);
  ABSL_RETURN_IF_ERROR(requested.status());
  ABSL_RETURN_IF_ERROR(root.status());
  return config;
}

}  // namespace mekong::checkpoint
