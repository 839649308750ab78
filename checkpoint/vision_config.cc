#include "checkpoint/vision_config.h"

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "checkpoint/json_file.h"
#include "kernels/vision.h"

namespace mekong::checkpoint {
namespace {

constexpr int kMaxDepth = 256;
constexpr int kMaxHeads = 64;
constexpr int kMaxFfnWidth = 1 << 15;
constexpr int kMaxPositionSide = 256;
constexpr int kMaxMediumTokens = 16384;  // 4,096 x 4,096 pixels, the most that Qwen's processors give

void RefuseVariants(const JsonObject& tower, int hidden_size) {
  tower.Expect("hidden_act", R"("gelu_pytorch_tanh")");
  tower.Expect("deepstack_visual_indexes", "[]");
  tower.Expect("in_channels", absl::StrCat(kernels::kColors));
  tower.Expect("patch_size", absl::StrCat(kernels::kPatchSide));
  tower.Expect("temporal_patch_size", absl::StrCat(kernels::kPatchFrames));
  tower.Expect("spatial_merge_size", absl::StrCat(kernels::kMergeSide));
  tower.Expect("out_hidden_size", absl::StrCat(hidden_size));
  const JsonObject rope = tower.Object("rope_parameters");
  rope.Number("rope_theta", kernels::kVisionRopeTheta, kernels::kVisionRopeTheta, kernels::kVisionRopeTheta);
}

// A key that is absent has transformers' default.
wire::ModelShape::Vision ReadTower(const JsonObject& tower) {
  wire::ModelShape::Vision vision;
  vision.set_depth(tower.Integer("depth", 1, kMaxDepth, 27));
  vision.set_width(tower.Integer("hidden_size", 64, kernels::kMaxLayerNormColumns, 1152));
  if (vision.width() % 64 != 0) tower.Refuse("hidden_size", "must be a multiple of 64");
  vision.set_heads(tower.Integer("num_heads", 1, kMaxHeads, 16));
  if (vision.width() % (4 * vision.heads()) != 0 || vision.width() > 128 * vision.heads()) {
    tower.Refuse("num_heads", "the size of a head must be a multiple of 4, and at most 128");
  }
  vision.set_ffn_width(tower.Integer("intermediate_size", 1, kMaxFfnWidth, 4304));
  const int places = tower.Integer("num_position_embeddings", 4, kMaxPositionSide * kMaxPositionSide, 2304);
  const int side = std::sqrt(places);
  if (side * side != places) tower.Refuse("num_position_embeddings", "must be a square");
  vision.set_position_side(side);
  vision.set_max_tokens(kMaxMediumTokens);
  return vision;
}

}  // namespace

absl::Status ReadVisionConfig(const Location& location, wire::ModelShape& shape) {
  ABSL_ASSIGN_OR_RETURN(const JsonObject root, ReadSettings(location, "config.json"));
  if (!root.Has("vision_config")) return absl::OkStatus();
  const JsonObject tower = root.Object("vision_config");
  RefuseVariants(tower, shape.hidden_size());
  wire::ModelShape::Vision& vision = *shape.mutable_vision() = ReadTower(tower);
  if (std::ranges::count(shape.rope().axes(), 0) == shape.rope().axes_size()) {
    root.Object("text_config")
        .Object("rope_parameters")
        .Refuse("mrope_section", "images need height and width");
  }

  const auto token = [&](const char* key) { return root.Integer(key, 0, shape.vocab_size() - 1); };
  vision.set_image_token(token("image_token_id"));
  vision.set_video_token(token("video_token_id"));
  vision.set_start_token(token("vision_start_token_id"));
  vision.set_end_token(token("vision_end_token_id"));
  if (root.status().ok()) return absl::OkStatus();
  return {root.status().code(),
          absl::StrCat(root.status().message(), "; --text-only leaves the vision tower out")};
}

}  // namespace mekong::checkpoint
