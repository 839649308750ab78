#include "worker/model.h"

#include <algorithm>

namespace mekong::worker {

using enum checkpoint::Parameter;

void VocabParallelEmbedding::operator()(const Pass& pass) const {
  pass.stream.Restart(pass.batch.rows);
  const Activations share = pass.stream.Share();
  pass.device.Run(kernels::Embed{pass.tokens, table_, first_token_, share});
  for (const auto& [first_row, embeddings] : pass.media) {
    kernels::CopyRows copy{.to = share.Rows(first_row, embeddings.rows)};
    if (first_token_ == 0) copy.from = embeddings;
    pass.device.Run(copy);
  }
}

Model::Model(WeightLoader& loader, const wire::ModelShape& shape, const wire::Shard& shard)
    : embedding_(loader, shard),
      final_norm_(loader.Vector(kFinalNorm)),
      output_head_(shape.tied_embeddings() ? embedding_.table() : loader.Matrix(kOutputHead)) {
  for (int layer = 0; layer < shape.layers_size(); ++layer) {
    layers_.emplace_back(LayerSource{loader, shape, shard, layer});
  }
  if (shape.mtp()) mtp_.emplace(LayerSource{loader, shape, shard, shape.layers_size()}, embedding_);
  if (shape.has_vision()) vision_.emplace(loader, shape.vision());
}

int Model::widest() const {
  int widest = mtp_ ? mtp_->widest() : 0;
  for (const Layer& layer : layers_) widest = std::max(widest, layer.widest());
  return widest;
}

Activations Model::Forward(const Pass& pass) const {
  embedding_(pass);
  for (const Layer& layer : layers_) layer.Forward(pass);
  return pass.stream.Finish(final_norm_);
}

MtpHead::MtpHead(const LayerSource& source, const VocabParallelEmbedding& embedding)
    : embedding_(embedding),
      embedding_norm_(source.loader.Vector(kMtpEmbeddingNorm)),
      hidden_norm_(source.loader.Vector(kMtpHiddenNorm)),
      projection_(source.loader.Matrix(kMtpProjection)),
      layer_(source),
      final_norm_(source.loader.Vector(kMtpFinalNorm)) {}

int MtpHead::widest() const { return std::max(projection_.shape.columns, layer_.widest()); }

Activations MtpHead::Forward(const Pass& pass, Activations previous_hidden) const {
  Join(pass, previous_hidden);
  layer_.Forward(pass);
  return pass.stream.Finish(final_norm_);
}

void MtpHead::Remember(const Pass& pass, Activations previous_hidden) const {
  Join(pass, previous_hidden);
  layer_.Remember(pass);
}

// Starts the residual stream from projection([norm(embedding), norm(previous hidden)]).
void MtpHead::Join(const Pass& pass, Activations previous_hidden) const {
  const int width = previous_hidden.columns;
  const Activations joined = pass.Projected(2 * width);
  embedding_(pass);
  pass.device.Run(
      kernels::CopyRows{.from = pass.stream.AddAndNorm(embedding_norm_), .to = joined.Columns(0, width)});
  pass.stream.NormAndRestart(previous_hidden, hidden_norm_, joined.Columns(width, width));
  pass.Multiply(joined, projection_, pass.stream.Whole());
}

}  // namespace mekong::worker
