// How the vision tower's work is cut, over ranks and over steps, for the coordinator and the workers alike.
#pragma once

#include <algorithm>

#include "kernels/cache_layout.h"
#include "kernels/vision.h"
#include "proto/model.pb.h"

namespace mekong::parallel {

// A medium's patches all go through one stage before any goes through the next: they are embedded, each block
// makes their keys and values and then attends, and they are merged into tokens. A unit is one stage for one
// page of each rank's patches, so unit u is stage u / pages() for page u % pages().
class TowerPlan {
 public:
  enum class Kind { kEmbed, kRemember, kAttend, kMerge };
  struct Stage {
    Kind kind;
    int block;
  };

  static constexpr int kPagePatches = kernels::kPageTokens;
  static constexpr int kTokensInPage = kPagePatches / kernels::kMergedPatches;

  // `vision` outlives the plan.
  TowerPlan(const wire::ModelShape::Vision& vision, int ranks, int tokens)
      : vision_(&vision), ranks_(ranks), tokens_(tokens) {}

  int patches() const { return tokens_ * kernels::kMergedPatches; }
  // For each rank. The last ranks' may be partly or wholly empty.
  int pages() const { return kernels::DivideUp(tokens_, ranks_ * kTokensInPage); }
  int units() const { return (2 * vision_->depth() + 2) * pages(); }
  // The rows of embeddings that are written, of which those past the medium's tokens mean nothing.
  int padded_tokens() const { return ranks_ * pages() * kTokensInPage; }

  Stage StageOf(int unit) const {
    const int stage = unit / pages(), block = (stage - 1) / 2;
    if (stage == 0) return {Kind::kEmbed, 0};
    if (block == vision_->depth()) return {Kind::kMerge, 0};
    return {stage % 2 == 1 ? Kind::kRemember : Kind::kAttend, block};
  }

  // Roughly in proportion to a unit's time: 1 is a patch through a square matrix of the tower's width.
  double Work(int unit) const {
    const double width = vision_->width();
    switch (StageOf(unit).kind) {
      case Kind::kEmbed:
        return kPagePatches * (kernels::kPatchValues / width);
      case Kind::kRemember:
        return kPagePatches * 2;
      case Kind::kAttend:
        return kPagePatches * (2 + 2 * (vision_->ffn_width() + patches()) / width);
      case Kind::kMerge:
        break;
    }
    return kPagePatches * 2 * kernels::kMergedPatches;
  }

 private:
  const wire::ModelShape::Vision* vision_;
  int ranks_;
  int tokens_;
};

inline int MaxMediumTokens(const wire::ModelShape::Vision& vision, int max_model_len) {
  return std::min(vision.max_tokens(), max_model_len);
}

// The rows of embeddings that every rank keeps. One page of a prompt may need two of the largest media and
// small ones between them, and a ring may waste the room of another where it wraps.
inline int EmbeddingRows(const wire::ModelShape::Vision& vision, int ranks, int max_model_len) {
  return 3 * (MaxMediumTokens(vision, max_model_len) + ranks * TowerPlan::kTokensInPage) +
         kernels::kPageTokens;
}

}  // namespace mekong::parallel
