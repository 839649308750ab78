// One rank's part of the model: from tokens to hidden rows, and the head that guesses ahead.
#pragma once

#include <optional>
#include <vector>

#include "worker/layers.h"
#include "worker/vision_tower.h"

namespace mekong::worker {

// Split by token: the rank that holds a token's row contributes it, and the others zeros. Media count as
// the first rank's.
class VocabParallelEmbedding {
 public:
  VocabParallelEmbedding(WeightLoader& loader, const wire::Shard& shard)
      : table_(loader.Matrix(checkpoint::Parameter::kEmbedding)), first_token_(shard.vocabulary().begin()) {}

  const kernels::Weight& table() const { return table_; }
  // Starts the residual stream from the pass's tokens and media.
  void operator()(const Pass& pass) const;

 private:
  kernels::Weight table_;
  int first_token_;
};

// The multi-token-prediction head. Its row at position p joins token p with the hidden row of p - 1, so that
// a page of its KV depends on no later token. RoPE is relative, so being one position late changes nothing.
class MtpHead {
 public:
  MtpHead(const LayerSource& source, const VocabParallelEmbedding& embedding);

  int widest() const;
  // Rows for the output head, which predict the token after each row's.
  Activations Forward(const Pass& pass, Activations previous_hidden) const;
  // Only stores the rows' keys and values.
  void Remember(const Pass& pass, Activations previous_hidden) const;

 private:
  void Join(const Pass& pass, Activations previous_hidden) const;

  VocabParallelEmbedding embedding_;
  const float* embedding_norm_;
  const float* hidden_norm_;
  kernels::Weight projection_;
  Layer layer_;
  const float* final_norm_;
};

class Model {
 public:
  Model(WeightLoader& loader, const wire::ModelShape& shape, const wire::Shard& shard);

  // The most columns that it needs of the workspace.
  int widest() const;
  // Rows for the output head, which predict the token after each row's.
  Activations Forward(const Pass& pass) const;
  // This rank's rows of the vocabulary.
  const kernels::Weight& output_head() const { return output_head_; }
  const std::optional<MtpHead>& mtp() const { return mtp_; }
  const std::optional<VisionTower>& vision() const { return vision_; }

 private:
  VocabParallelEmbedding embedding_;
  std::vector<Layer> layers_;
  const float* final_norm_;
  kernels::Weight output_head_;
  std::optional<MtpHead> mtp_;
  std::optional<VisionTower> vision_;
};

}  // namespace mekong::worker
