#include "checkpoint/gguf/tensors.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "checkpoint/config.h"
#include "checkpoint/encodings/encoding.h"
#include "checkpoint/gguf/file.h"
#include "checkpoint/gguf/settings.h"
#include "kernels/cache_layout.h"
#include "kernels/vision.h"

namespace mekong::checkpoint {
namespace {

using wire::ModelShape;

constexpr int64_t kGdnHead = kernels::kGdnHeadSize;

// What the converter does to a tensor, besides renaming it.
enum Form {
  kVector,
  kNorm,  // gains 1, if it is zero-centred
  kMatrix,
  kRotated,  // Llama's: each head's halves are interleaved
  // Qwen3.5's value heads are dealt out among the key heads: in the last rows, or in the columns.
  kValueRows,
  kValueColumns,
  kHeadRows,
  kHeadVector,
  kDecay,        // likewise, and holds -exp(A_log)
  kConvolution,  // likewise, and loses its middle dimension
  kExperts,      // one matrix for each
};

struct Rule {
  std::string_view gguf;
  std::string_view name;
  Form form;
};

constexpr Rule kOuterRules[] = {
    {"token_embd.weight", "model.embed_tokens.weight", kMatrix},
    {"output_norm.weight", "model.norm.weight", kNorm},
    {"output.weight", "lm_head.weight", kMatrix},
};

// These follow "blk.N.", and their names "mtp.".
constexpr Rule kMtpRules[] = {
    {"nextn.eh_proj.weight", "fc.weight", kMatrix},
    {"nextn.enorm.weight", "pre_fc_norm_embedding.weight", kNorm},
    {"nextn.hnorm.weight", "pre_fc_norm_hidden.weight", kNorm},
    {"nextn.shared_head_norm.weight", "norm.weight", kNorm},
};

constexpr Rule kLayerRules[] = {
    {"attn_norm.weight", "input_layernorm.weight", kNorm},
    {"post_attention_norm.weight", "post_attention_layernorm.weight", kNorm},
    {"ffn_norm.weight", "post_attention_layernorm.weight", kNorm},
    {"attn_q.weight", "self_attn.q_proj.weight", kRotated},
    {"attn_k.weight", "self_attn.k_proj.weight", kRotated},
    {"attn_v.weight", "self_attn.v_proj.weight", kMatrix},
    {"attn_output.weight", "self_attn.o_proj.weight", kMatrix},
    {"attn_q_norm.weight", "self_attn.q_norm.weight", kNorm},
    {"attn_k_norm.weight", "self_attn.k_norm.weight", kNorm},
    {"attn_qkv.weight", "linear_attn.in_proj_qkv.weight", kValueRows},
    {"attn_gate.weight", "linear_attn.in_proj_z.weight", kValueRows},
    {"ssm_in.weight", "linear_attn.in_proj_qkvz.weight", kMatrix},
    {"ssm_ba.weight", "linear_attn.in_proj_ba.weight", kMatrix},
    {"ssm_beta.weight", "linear_attn.in_proj_b.weight", kHeadRows},
    {"ssm_alpha.weight", "linear_attn.in_proj_a.weight", kHeadRows},
    {"ssm_a", "linear_attn.A_log", kDecay},
    {"ssm_dt.bias", "linear_attn.dt_bias", kHeadVector},
    {"ssm_conv1d.weight", "linear_attn.conv1d.weight", kConvolution},
    {"ssm_norm.weight", "linear_attn.norm.weight", kVector},
    {"ssm_out.weight", "linear_attn.out_proj.weight", kValueColumns},
    {"ffn_gate.weight", "mlp.gate_proj.weight", kMatrix},
    {"ffn_up.weight", "mlp.up_proj.weight", kMatrix},
    {"ffn_down.weight", "mlp.down_proj.weight", kMatrix},
    {"ffn_gate_inp.weight", "mlp.gate.weight", kMatrix},
    {"ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", kMatrix},
    {"ffn_gate_shexp.weight", "mlp.shared_expert.gate_proj.weight", kMatrix},
    {"ffn_up_shexp.weight", "mlp.shared_expert.up_proj.weight", kMatrix},
    {"ffn_down_shexp.weight", "mlp.shared_expert.down_proj.weight", kMatrix},
    {"ffn_gate_exps.weight", "gate_proj.weight", kExperts},
    {"ffn_up_exps.weight", "up_proj.weight", kExperts},
    {"ffn_down_exps.weight", "down_proj.weight", kExperts},
};

// Modules, each with a weight and most with a bias.
constexpr Rule kTowerRules[] = {
    {"v.patch_embd", "patch_embed.proj", kMatrix}, {"v.position_embd", "pos_embed", kMatrix},
    {"v.post_ln", "merger.norm", kVector},         {"mm.0", "merger.linear_fc1", kMatrix},
    {"mm.2", "merger.linear_fc2", kMatrix},
};

constexpr Rule kTowerBlockRules[] = {
    {"ln1", "norm1", kVector}, {"attn_qkv", "attn.qkv", kMatrix},     {"attn_out", "attn.proj", kMatrix},
    {"ln2", "norm2", kVector}, {"ffn_up", "mlp.linear_fc1", kMatrix}, {"ffn_down", "mlp.linear_fc2", kMatrix},
};

const Rule* FindRule(absl::Span<const Rule> rules, std::string_view name) {
  const auto found = std::ranges::find(rules, name, &Rule::gguf);
  return found == rules.end() ? nullptr : &*found;
}

// Takes PREFIX and "N." off `name`, if it starts so.
std::optional<int> ConsumeBlock(std::string_view prefix, std::string_view& name) {
  if (!name.starts_with(prefix)) return std::nullopt;
  const std::pair<std::string_view, std::string_view> parts =
      absl::StrSplit(name.substr(prefix.size()), absl::MaxSplits('.', 1));
  int block = 0;
  if (!absl::SimpleAtoi(parts.first, &block) || block < 0) return std::nullopt;
  name = parts.second;
  return block;
}

absl::Status Bad(const StoredTensor& tensor, const auto&... words) {
  return TensorError("", tensor, absl::StrCat(words...));
}

absl::Status Misshapen(const StoredTensor& tensor, const auto&... need) {
  return Bad(tensor, "has shape [", absl::StrJoin(tensor.shape, ", "), "], but must have ", need...);
}

// llama.cpp's tools drop leading dimensions of 1.
void RestoreDimensions(StoredTensor& tensor, size_t count) {
  if (tensor.shape.size() < count) tensor.shape.insert(tensor.shape.begin(), count - tensor.shape.size(), 1);
}

StoredTensor RowsOf(const StoredTensor& whole, Span rows) {
  StoredTensor part = whole;
  const int64_t row_bytes = whole.bytes / whole.rows();
  part.shape = {rows.count, whole.columns()};
  part.offset += rows.first * row_bytes;
  part.bytes = rows.count * row_bytes;
  return part;
}

absl::Status Put(const std::string& name, StoredTensor&& tensor, StoredTensors& tensors) {
  if (tensor.shape.size() == 1 && tensor.bytes < 2 * tensor.rows()) {
    return Bad(tensor, "has type ", tensor.type_name, ", but a vector must be F32, F16 or BF16");
  }
  const auto [place, added] = tensors.try_emplace(name, std::move(tensor));
  return added ? absl::OkStatus() : Bad(place->second, "is stored twice");
}

class TextNamer {
 public:
  TextNamer(const Config& config, StoredTensors& out)
      : shape_(config.shape),
        llama_(config.model_type == "llama"),
        deals_heads_(config.model_type != "qwen3_next"),
        out_(out) {}

  absl::Status Add(const std::string& gguf_name, StoredTensor tensor) {
    std::string_view name = gguf_name;
    const std::optional<int> block = ConsumeBlock("blk.", name);
    if (block && *block < shape_.layers_size() + shape_.mtp())
      return AddToBlock(*block, name, std::move(tensor));
    const Rule* rule = FindRule(kOuterRules, gguf_name);
    return rule ? Apply("", *rule, std::move(tensor)) : Put(gguf_name, std::move(tensor), out_);
  }

 private:
  struct Piece {
    std::string_view name;
    int64_t rows;
  };

  absl::Status AddToBlock(int block, std::string_view name, StoredTensor tensor) {
    const int layers = shape_.layers_size();
    if (const std::vector<Piece> pieces = PiecesOf(block, name); !pieces.empty()) {
      return AddPieces(block, pieces, tensor);
    }
    if (const Rule* rule = FindRule(kMtpRules, name); rule && block == layers) {
      return Apply("mtp.", *rule, std::move(tensor));
    }
    const std::string prefix = block < layers ? absl::StrCat("model.layers.", block, ".") : "mtp.layers.0.";
    if (name == "ffn_gate_up_exps.weight") {
      return AddExperts(prefix, {"gate_proj.weight", "up_proj.weight"}, std::move(tensor));
    }
    const Rule* rule = FindRule(kLayerRules, name);
    return rule ? Apply(prefix, *rule, std::move(tensor))
                : Put(absl::StrCat(prefix, name), std::move(tensor), out_);
  }

  // Of a tensor in which the converter has stacked several.
  std::vector<Piece> PiecesOf(int block, std::string_view name) const {
    if (block < shape_.layers_size() && shape_.layers(block) == ModelShape::GATED_DELTA) {
      const int64_t heads = shape_.gated_delta().value_heads();
      if (name == "ssm_beta_alpha.weight") return {{"ssm_beta.weight", heads}, {"ssm_alpha.weight", heads}};
      if (name != "attn_qkv_gate.weight") return {};
      return {{"attn_qkv.weight", (2 * shape_.gated_delta().key_heads() + heads) * kGdnHead},
              {"attn_gate.weight", heads * kGdnHead}};
    }
    if (name != "attn_qkv.weight") return {};
    const ModelShape::Attention& attention = shape_.attention();
    const int64_t size = attention.head_size();
    return {{"attn_q.weight", size * attention.query_heads() * (attention.output_gate() ? 2 : 1)},
            {"attn_k.weight", size * attention.kv_heads()},
            {"attn_v.weight", size * attention.kv_heads()}};
  }

  absl::Status AddPieces(int block, const std::vector<Piece>& pieces, const StoredTensor& whole) {
    int64_t rows = 0;
    for (const Piece& piece : pieces) rows += piece.rows;
    if (whole.shape.size() != 2 || whole.rows() != rows) return Misshapen(whole, rows, " rows");
    for (int64_t first = 0; const Piece& piece : pieces) {
      ABSL_RETURN_IF_ERROR(AddToBlock(block, piece.name, RowsOf(whole, {first, piece.rows})));
      first += piece.rows;
    }
    return absl::OkStatus();
  }

  // Each expert has one matrix for each of `names`.
  absl::Status AddExperts(const std::string& prefix, std::initializer_list<std::string_view> names,
                          StoredTensor all) {
    const int64_t count = shape_.experts().count(), matrices = count * names.size();
    RestoreDimensions(all, 3);
    if (all.shape.size() != 3 || all.shape[0] != count || all.rows() % matrices != 0) {
      return Misshapen(all, count, " experts");
    }
    Span rows{0, all.rows() / matrices};
    for (int expert = 0; expert < count; ++expert) {
      for (const std::string_view name : names) {
        ABSL_RETURN_IF_ERROR(
            Put(absl::StrCat(prefix, "mlp.experts.", expert, ".", name), RowsOf(all, rows), out_));
        rows.first += rows.count;
      }
    }
    return absl::OkStatus();
  }

  absl::Status Apply(const std::string& prefix, const Rule& rule, StoredTensor tensor) {
    const Form form = rule.form;
    if (form == kExperts) return AddExperts(prefix, {rule.name}, std::move(tensor));
    const bool is_vector = form == kVector || form == kNorm || form == kHeadVector || form == kDecay;
    RestoreDimensions(tensor, is_vector ? 1 : 2);
    if (form == kConvolution) tensor.shape.insert(tensor.shape.end() - 1, 1);

    if (form == kNorm && shape_.zero_centered_norms()) tensor.folded = StoredTensor::Folded::kOneAdded;
    if (form == kDecay) tensor.folded = StoredTensor::Folded::kNegatedExp;
    if (form == kRotated) tensor.row_order = Interleaved(tensor.rows());
    if (form == kValueRows || form == kConvolution) tensor.row_order = Dealt(tensor.rows(), kGdnHead);
    if (form == kHeadRows || form == kHeadVector || form == kDecay)
      tensor.row_order = Dealt(tensor.rows(), 1);
    if (form == kValueColumns) tensor.column_order = Dealt(tensor.columns(), kGdnHead);
    return Put(absl::StrCat(prefix, rule.name), std::move(tensor), out_);
  }

  // In both orders, a tensor of an impossible size stays as it is, for CheckTensors to refuse.
  Order Interleaved(int64_t rows) const {
    const int size = shape_.attention().head_size(), half = size / 2;
    if (!llama_ || rows % size != 0 || rows > size * shape_.attention().query_heads()) return {};
    Order order;
    for (int row = 0; row < rows; ++row) {
      order.places.push_back(row / size * size + row % half * 2 + row % size / half);
    }
    return order;
  }

  // The value heads, of `run` each, are the last of `size`.
  Order Dealt(int64_t size, int64_t run) const {
    const int keys = shape_.gated_delta().key_heads(), values = shape_.gated_delta().value_heads();
    if (!deals_heads_ || keys == values || (size != values * run && size != (2 * keys + values) * run))
      return {};
    const int first = size / run - values, ratio = values / keys;
    Order order{run, std::vector<int>(first)};
    std::iota(order.places.begin(), order.places.end(), 0);
    for (int head = 0; head < values; ++head)
      order.places.push_back(first + head % ratio * keys + head / ratio);
    return order;
  }

  const ModelShape& shape_;
  const bool llama_;
  const bool deals_heads_;
  StoredTensors& out_;
};

// The convolution over a patch is stored as one tensor for each frame, of [outputs, colours * pixels].
class FramesEncoding final : public Encoding {
 public:
  using Frames = std::array<StoredTensor, kernels::kPatchFrames>;
  static constexpr int kPixels = kernels::kPatchSide * kernels::kPatchSide;

  explicit FramesEncoding(Frames frames) : frames_(std::move(frames)) {}

  absl::Status ReadFloats(const Region& region, kernels::Matrix<float> out) const override {
    constexpr int kColumns = kernels::kColors * kPixels;
    std::array<std::vector<float>, kernels::kPatchFrames> values;
    for (int frame = 0; frame < kernels::kPatchFrames; ++frame) {
      ABSL_ASSIGN_OR_RETURN(values[frame], frames_[frame].ReadFloats(region.rows, {0, kColumns}));
    }
    for (int row = 0; row < region.rows.count; ++row) {
      for (int i = 0; i < region.columns.count; ++i) {
        const int column = region.columns.first + i, plane = column / kPixels;
        const int colour = plane / kernels::kPatchFrames, frame = plane % kernels::kPatchFrames;
        out[row][i] = values[frame][row * kColumns + colour * kPixels + column % kPixels];
      }
    }
    return absl::OkStatus();
  }

 private:
  Frames frames_;
};

absl::Status JoinFrames(StoredTensors& tower) {
  const auto first = tower.find("v.patch_embd.weight"), second = tower.find("v.patch_embd.weight.1");
  if (first == tower.end() || second == tower.end()) return absl::OkStatus();
  StoredTensor& joined = first->second;
  const std::vector<int64_t> shape{joined.shape[0], kernels::kColors, kernels::kPatchSide,
                                   kernels::kPatchSide};
  FramesEncoding::Frames frames{joined, second->second};
  for (StoredTensor& frame : frames) {
    if (frame.shape != shape) return Misshapen(frame, "[", absl::StrJoin(shape, ", "), "]");
    frame.shape = {shape[0], kernels::kColors * FramesEncoding::kPixels};
  }
  joined.shape.insert(joined.shape.begin() + 2, kernels::kPatchFrames);
  joined.encoding = std::make_shared<FramesEncoding>(std::move(frames));
  tower.erase(second);
  return absl::OkStatus();
}

absl::Status AddTower(StoredTensors tower, StoredTensors& out) {
  ABSL_RETURN_IF_ERROR(JoinFrames(tower));
  for (auto& [gguf_name, tensor] : tower) {
    std::string_view name = gguf_name;
    const std::optional<int> block = ConsumeBlock("v.blk.", name);
    const size_t dot = std::min(name.rfind('.'), name.size());
    const Rule* rule = FindRule(block ? absl::MakeSpan(kTowerBlockRules) : kTowerRules, name.substr(0, dot));
    ABSL_RETURN_IF_ERROR(Put(absl::StrCat("model.visual.", block ? absl::StrCat("blocks.", *block, ".") : "",
                                          rule ? rule->name : name.substr(0, dot), name.substr(dot)),
                             std::move(tensor), out));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<StoredTensors> OpenGgufTensors(const Location& location) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<GgufFile> parts, GgufFile::OpenParts(location.path));
  ABSL_ASSIGN_OR_RETURN(const JsonObject settings, GgufTextConfig(parts));
  ABSL_ASSIGN_OR_RETURN(const Config config, ParseConfig(settings));
  StoredTensors tensors;
  TextNamer namer(config, tensors);
  for (const GgufFile& part : parts) {
    ABSL_ASSIGN_OR_RETURN(StoredTensors stored, part.Tensors(location.headers_only));
    for (auto& [name, tensor] : stored) ABSL_RETURN_IF_ERROR(namer.Add(name, std::move(tensor)));
  }
  if (location.mmproj.empty()) return tensors;

  ABSL_ASSIGN_OR_RETURN(const GgufFile tower, GgufFile::Open(location.mmproj));
  ABSL_ASSIGN_OR_RETURN(StoredTensors stored, tower.Tensors(location.headers_only));
  ABSL_RETURN_IF_ERROR(AddTower(std::move(stored), tensors));
  return tensors;
}

}  // namespace mekong::checkpoint
