#include "checkpoint/tensor_table.h"

#include "absl/strings/str_cat.h"
#include "checkpoint/vision_config.h"
#include "kernels/cache_layout.h"
#include "kernels/vision.h"

namespace mekong::checkpoint {
namespace {

using enum Parameter;
using enum Declaration::Kind;
using Slices = std::vector<Slice>;

constexpr int64_t kGdnHead = kernels::kGdnHeadSize;

// The rows or columns of `range`, whose items take `size` each, in a section that begins at `start`.
Span Part(const wire::Range& range, int64_t size = 1, int64_t start = 0) {
  return {start + range.begin() * size, (range.end() - range.begin()) * size};
}

// For tensors in which heads interleave: `size` rows for each head of `range`, from `start(head)` on.
template <class Start>
void AddEachHead(Slices& slices, Slice tensor, const wire::Range& range, int64_t size, Start start) {
  for (int head = range.begin(); head < range.end(); ++head) {
    tensor.rows = {start(head), size};
    slices.push_back(tensor);
  }
}

bool HasPrefix(const StoredTensors& stored, std::string_view prefix) {
  const auto first = stored.lower_bound(prefix);
  return first != stored.end() && first->first.starts_with(prefix);
}

class Table {
 public:
  Table(const wire::ModelShape& shape, const wire::Shard& shard, const StoredTensors& stored)
      : shape_(shape), shard_(shard), stored_(stored), hidden_(shape.hidden_size()) {}

  std::vector<Declaration> Declare() && {
    const std::string multimodal = "model.language_model.";
    const bool nested = Stored(multimodal + "embed_tokens.weight") || Stored(multimodal + "norm.weight");
    const std::string prefix = nested ? multimodal : "model.";

    const auto by_token = [&](std::string name) {
      return Rows(std::move(name), shape_.vocab_size(), Part(shard_.vocabulary()));
    };
    Add(kEmbedding, kLookup, {by_token(prefix + "embed_tokens.weight")});
    Norm(kFinalNorm, prefix + "norm.weight", hidden_);
    if (!shape_.tied_embeddings()) Add(kOutputHead, kLinear, {by_token("lm_head.weight")});
    if (shape_.mtp()) {
      Norm(kMtpEmbeddingNorm, "mtp.pre_fc_norm_embedding.weight", hidden_);
      Norm(kMtpHiddenNorm, "mtp.pre_fc_norm_hidden.weight", hidden_);
      Columns(kMtpProjection, "mtp.fc.weight", 2 * hidden_, {0, 2 * hidden_});
      Norm(kMtpFinalNorm, "mtp.norm.weight", hidden_);
    }

    for (; layer_ < shape_.layers_size(); ++layer_) {
      Layer(absl::StrCat(prefix, "layers.", layer_, "."), shape_.layers(layer_));
    }
    if (shape_.mtp()) Layer("mtp.layers.0.", wire::ModelShape::ATTENTION);
    if (shape_.has_vision()) Vision(VisionPrefix(stored_).value_or("model.visual."));
    return std::move(declarations_);
  }

 private:
  void Layer(const std::string& prefix, wire::ModelShape::Mixer mixer) {
    Norm(kMixerNorm, prefix + "input_layernorm.weight", hidden_);
    if (mixer == wire::ModelShape::ATTENTION) {
      Attention(prefix + "self_attn.");
    } else {
      GatedDelta(prefix + "linear_attn.");
    }
    Norm(kFfnNorm, prefix + "post_attention_layernorm.weight", hidden_);
    FeedForward(prefix + (shape_.has_experts() ? "mlp.shared_expert." : "mlp."));
    if (shape_.has_experts()) Experts(prefix + "mlp.");
  }

  void Attention(const std::string& prefix) {
    const wire::ModelShape::Attention& attention = shape_.attention();
    const int64_t size = attention.head_size();
    const int64_t query_rows = attention.query_heads() * size, kv_rows = attention.kv_heads() * size;

    // Each stored query head is followed by its gate.
    const int parts = attention.output_gate() ? 2 : 1;
    Slices qkv;
    for (int part = 0; part < parts; ++part) {
      AddEachHead(qkv, Rows(prefix + "q_proj.weight", parts * query_rows), shard_.query_heads(), size,
                  [&](int head) { return (head * parts + part) * size; });
    }
    qkv.push_back(Rows(prefix + "k_proj.weight", kv_rows, Part(shard_.kv_heads(), size)));
    qkv.push_back(Rows(prefix + "v_proj.weight", kv_rows, Part(shard_.kv_heads(), size)));
    Add(kQkv, kLinear, std::move(qkv)).divisible = true;

    if (attention.qk_norm()) {
      Norm(kQueryNorm, prefix + "q_norm.weight", size);
      Norm(kKeyNorm, prefix + "k_norm.weight", size);
    }
    Columns(kAttentionOut, prefix + "o_proj.weight", query_rows, Part(shard_.query_heads(), size));
  }

  void GatedDelta(const std::string& prefix) {
    const int64_t heads = shape_.gated_delta().value_heads();
    const int64_t key_rows = shape_.gated_delta().key_heads() * kGdnHead, value_rows = heads * kGdnHead;
    const int64_t channels = 2 * key_rows + value_rows;
    const Span values = Part(shard_.value_heads(), kGdnHead), own_heads = Part(shard_.value_heads());
    // The rank's share of a tensor that holds all of q, all of k and all of v.
    const auto qkv = [&](const std::string& name, const std::vector<int64_t>& shape) {
      return Slices{{name, shape, Part(shard_.key_heads(), kGdnHead)},
                    {name, shape, Part(shard_.key_heads(), kGdnHead, key_rows)},
                    {name, shape, Part(shard_.value_heads(), kGdnHead, 2 * key_rows)}};
    };

    if (Stored(prefix + "in_proj_qkvz.weight")) {
      GroupedProjections(Rows(prefix + "in_proj_qkvz.weight", channels + value_rows));
    } else {
      Slices in = qkv(prefix + "in_proj_qkv.weight", {channels, hidden_});
      in.push_back(Rows(prefix + "in_proj_z.weight", value_rows, values));
      Add(kGdnIn, kLinear, std::move(in)).divisible = true;
    }
    if (Stored(prefix + "in_proj_ba.weight") || Stored(prefix + "in_proj_qkvz.weight")) {
      GroupedGates(Rows(prefix + "in_proj_ba.weight", 2 * heads));
    } else {
      Add(kGdnGates, kLinear,
          {Rows(prefix + "in_proj_b.weight", heads, own_heads),
           Rows(prefix + "in_proj_a.weight", heads, own_heads)});
    }
    Add(kGdnConv, kVector, qkv(prefix + "conv1d.weight", {channels, 1, kernels::kConvTaps})).columns = {
        0, kernels::kConvTaps};
    Vector(kGdnALog, prefix + "A_log", heads, own_heads);
    Vector(kGdnDtBias, prefix + "dt_bias", heads, own_heads);
    Vector(kGdnNorm, prefix + "norm.weight", kGdnHead, {0, kGdnHead});
    Columns(kGdnOut, prefix + "out_proj.weight", value_rows, values);
  }

  // Qwen3-Next stores a group for each key head: its q and k, then its value heads' v, then their z.
  void GroupedProjections(const Slice& qkvz) {
    const int ratio = ValuesPerKey(), group = 2 + 2 * ratio;
    Slices in;
    for (const int part : {0, 1}) {
      AddEachHead(in, qkvz, shard_.key_heads(), kGdnHead,
                  [&](int head) { return (head * group + part) * kGdnHead; });
    }
    for (const int part : {0, ratio}) {
      AddEachHead(in, qkvz, shard_.value_heads(), kGdnHead,
                  [&](int head) { return (head / ratio * group + 2 + part + head % ratio) * kGdnHead; });
    }
    Add(kGdnIn, kLinear, std::move(in)).divisible = true;
  }

  // Its b and a are grouped alike.
  void GroupedGates(const Slice& ba) {
    const int ratio = ValuesPerKey();
    Slices gates;
    for (const int part : {0, ratio}) {
      AddEachHead(gates, ba, shard_.value_heads(), 1,
                  [&](int head) { return head / ratio * 2 * ratio + part + head % ratio; });
    }
    Add(kGdnGates, kLinear, std::move(gates));
  }

  int ValuesPerKey() const { return shape_.gated_delta().value_heads() / shape_.gated_delta().key_heads(); }

  void FeedForward(const std::string& prefix) {
    const int64_t width = shape_.ffn_width();
    const Span own = Part(shard_.ffn_columns());
    Slices up = {Rows(prefix + "gate_proj.weight", width, own), Rows(prefix + "up_proj.weight", width, own)};
    Add(kFfnUp, kSwiglu, std::move(up)).divisible = !shape_.has_experts();
    Columns(kFfnDown, prefix + "down_proj.weight", width, own);
  }

  void Experts(const std::string& prefix) {
    const int64_t count = shape_.experts().count(), width = shape_.experts().width();
    Add(kRouter, kPlainMatrix,
        {Rows(prefix + "gate.weight", count, {0, count}),
         Rows(prefix + "shared_expert_gate.weight", 1, {0, 1})});

    // One checkpoint may stack the experts of some layers and not of others.
    const std::string all_up = prefix + "experts.gate_up_proj", all_down = prefix + "experts.down_proj";
    const bool stacked = Stored(all_up) || Stored(all_down);
    const Span own = Part(shard_.experts());
    Slices up, down;
    for (int matrix = 0; matrix < own.count; ++matrix) {
      const int64_t expert = own.first + matrix;
      if (stacked) {
        up.push_back({all_up, {count, 2 * width, hidden_}, {expert * 2 * width, 2 * width}, matrix});
        down.push_back({all_down, {count, hidden_, width}, {expert * hidden_, hidden_}, matrix});
      } else {
        const std::string one = absl::StrCat(prefix, "experts.", expert, ".");
        up.push_back({one + "gate_proj.weight", {width, hidden_}, {0, width}, matrix});
        up.push_back({one + "up_proj.weight", {width, hidden_}, {0, width}, matrix});
        down.push_back({one + "down_proj.weight", {hidden_, width}, {0, hidden_}, matrix});
      }
    }
    const int matrices = own.count;
    declarations_.push_back(
        {kExpertsUp, layer_, kSwiglu, {0, hidden_}, std::move(up), static_cast<int>(2 * width), matrices});
    declarations_.push_back(
        {kExpertsDown, layer_, kLinear, {0, width}, std::move(down), shape_.hidden_size(), matrices});
  }

  void Vision(const std::string& prefix) {
    const wire::ModelShape::Vision& vision = shape_.vision();
    const int64_t width = vision.width(), merged = kernels::kMergedPatches * width;
    const int64_t places = vision.position_side() * vision.position_side();
    layer_ = 0;
    Add(kVisionPlaces, kTable, {{prefix + "pos_embed.weight", {places, width}, {0, places}}}).columns = {
        0, width};
    WithBias(kVisionPatch, prefix + "patch_embed.proj",
             {width, kernels::kColors, kernels::kPatchFrames, kernels::kPatchSide, kernels::kPatchSide});
    WithBias(kMergerNorm, prefix + "merger.norm", {width});
    WithBias(kMergerUp, prefix + "merger.linear_fc1", {merged, merged});
    WithBias(kMergerDown, prefix + "merger.linear_fc2", {hidden_, merged});
    for (; layer_ < vision.depth(); ++layer_) VisionBlock(absl::StrCat(prefix, "blocks.", layer_, "."));
  }

  void VisionBlock(const std::string& prefix) {
    const wire::ModelShape::Vision& vision = shape_.vision();
    const int64_t width = vision.width(), ffn = vision.ffn_width();
    const Padding half_heads{width / vision.heads() / 2, PaddedHeadSize(vision) / 2};
    const Padding ffn_columns{ffn, kernels::RoundUp(ffn, 64)};
    WithBias(kVisionAttentionNorm, prefix + "norm1", {width});
    WithBias(kVisionQuery, prefix + "attn.qkv", {3 * width, width}, {0, width}, half_heads);
    WithBias(kVisionKeyValue, prefix + "attn.qkv", {3 * width, width}, {width, 2 * width}, half_heads);
    WithBias(kVisionOut, prefix + "attn.proj", {width, width}).column_padding = half_heads;
    WithBias(kVisionFfnNorm, prefix + "norm2", {width});
    WithBias(kVisionUp, prefix + "mlp.linear_fc1", {ffn, width}, {0, ffn}, ffn_columns);
    WithBias(kVisionDown, prefix + "mlp.linear_fc2", {width, ffn}).column_padding = ffn_columns;
  }

  // Declares a module's bias, and its weight, which is returned.
  Declaration& WithBias(Parameter parameter, const std::string& module, const std::vector<int64_t>& shape) {
    return WithBias(parameter, module, shape, {0, shape[0]}, {shape[0], shape[0]});
  }
  Declaration& WithBias(Parameter parameter, const std::string& module, const std::vector<int64_t>& shape,
                        Span rows, Padding padding) {
    const auto add = [&](const char* suffix, const std::vector<int64_t>& stored_shape) -> Declaration& {
      Slices slices;
      for (int64_t row = rows.first; row < rows.first + rows.count; row += padding.run) {
        slices.push_back(
            {module + suffix, stored_shape, {row, padding.run}, 0, padding.padded - padding.run});
      }
      Declaration& added =
          Add(parameter, stored_shape.size() > 1 ? kPlainMatrix : kVector, std::move(slices));
      added.columns = {0, ColumnsOf(stored_shape)};
      return added;
    };
    add(".bias", {shape[0]}).bias = true;
    return add(".weight", shape);
  }

  bool Stored(const std::string& name) const { return stored_.contains(name); }

  // Of a matrix that reads the hidden state.
  Slice Rows(std::string name, int64_t all, Span own = {}) const {
    return {std::move(name), {all, hidden_}, own};
  }

  Declaration& Add(Parameter parameter, Declaration::Kind kind, Slices slices) {
    int rows = 0;
    for (const Slice& slice : slices) rows += slice.rows.count + slice.gap;
    return declarations_.emplace_back(
        Declaration{parameter, layer_, kind, {0, hidden_}, std::move(slices), rows});
  }

  // Of a matrix that writes the hidden state.
  Declaration& Columns(Parameter parameter, std::string name, int64_t all, Span own) {
    Declaration& declaration = Add(parameter, kLinear, {{std::move(name), {hidden_, all}, {0, hidden_}}});
    declaration.columns = own;
    return declaration;
  }

  void Vector(Parameter parameter, std::string name, int64_t all, Span own,
              Declaration::Kind kind = kVector) {
    Add(parameter, kind, {{std::move(name), {all}, own}}).columns = {0, 1};
  }

  void Norm(Parameter parameter, std::string name, int64_t size) {
    Vector(parameter, std::move(name), size, {0, size},
           shape_.zero_centered_norms() ? kNormFromOne : kVector);
  }

  const wire::ModelShape& shape_;
  const wire::Shard& shard_;
  const StoredTensors& stored_;
  const int64_t hidden_;
  int layer_ = 0;
  std::vector<Declaration> declarations_;
};

}  // namespace

std::optional<std::string> VisionPrefix(const StoredTensors& stored) {
  for (const char* prefix : {"model.visual.", "model.language_model.visual.", "visual."}) {
    if (HasPrefix(stored, prefix)) return prefix;
  }
  return std::nullopt;
}

bool HasMtp(const StoredTensors& stored) { return HasPrefix(stored, "mtp."); }

std::vector<Declaration> DeclareParameters(const wire::ModelShape& shape, const wire::Shard& shard,
                                           const StoredTensors& stored) {
  return Table(shape, shard, stored).Declare();
}

}  // namespace mekong::checkpoint
