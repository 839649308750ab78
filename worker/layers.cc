#include "worker/layers.h"

#include <algorithm>

#include "parallel/planner.h"

namespace mekong::worker {
namespace {

using enum checkpoint::Parameter;

bool IsMtp(const LayerSource& source) { return source.layer == source.shape.layers_size(); }

bool IsAttention(const LayerSource& source) {
  return IsMtp(source) || source.shape.layers(source.layer) == wire::ModelShape::ATTENTION;
}

// The layer's index among those with the same mixer, which is its place in the cache.
int CountEarlier(const LayerSource& source, wire::ModelShape::Mixer mixer) {
  return std::count(source.shape.layers().begin(), source.shape.layers().begin() + source.layer, mixer);
}

}  // namespace

GatedAttention::GatedAttention(const LayerSource& source)
    : qkv_(source.loader, source.layer),
      out_(source.loader, kAttentionOut, source.layer),
      op_{.layer = CountEarlier(source, wire::ModelShape::ATTENTION),
          .heads = parallel::AttentionHeads(source.shape, source.shard),
          .gated = source.shape.attention().output_gate(),
          .epsilon = source.shape.norm_epsilon(),
          .first_key = IsMtp(source) ? 1 : 0} {
  if (source.shape.attention().qk_norm()) {
    op_.q_norm = source.loader.Vector(kQueryNorm, source.layer);
    op_.k_norm = source.loader.Vector(kKeyNorm, source.layer);
  }
}

void GatedAttention::Forward(const Pass& pass, const float* norm) const {
  const Activations heads = pass.Mixed(out_.inputs());
  Attend(pass, qkv_(pass, norm), heads);
  out_(pass, heads);
}

void GatedAttention::Remember(const Pass& pass, const float* norm) const {
  const int first_key_column = out_.inputs() * (op_.gated ? 2 : 1);
  Attend(pass, qkv_(pass, norm, first_key_column), {});
}

void GatedAttention::Attend(const Pass& pass, Activations qkv, Activations out) const {
  kernels::Attention op = op_;
  op.batch = pass.batch;
  op.cache = pass.cache;
  op.rotation = pass.rotation;
  op.qkv = qkv;
  op.out = out;
  pass.device.Run(op);
}

GatedDeltaNet::GatedDeltaNet(const LayerSource& source)
    : in_(source.loader, {kGdnIn, kGdnGates}, source.layer),
      out_(source.loader, kGdnOut, source.layer),
      op_{.layer = CountEarlier(source, wire::ModelShape::GATED_DELTA),
          .heads = parallel::GatedDeltaHeads(source.shape, source.shard),
          .conv = source.loader.Vector(kGdnConv, source.layer),
          .a_log = source.loader.Vector(kGdnALog, source.layer),
          .dt_bias = source.loader.Vector(kGdnDtBias, source.layer),
          .norm = source.loader.Vector(kGdnNorm, source.layer),
          .epsilon = source.shape.norm_epsilon()} {}

void GatedDeltaNet::Forward(const Pass& pass, const float* norm) const {
  kernels::GatedDelta op = op_;
  op.batch = pass.batch;
  op.cache = pass.cache;
  op.in = in_(pass, norm);
  op.out = pass.Mixed(out_.inputs());
  pass.device.Run(op);
  out_(pass, op.out);
}

DenseNetwork::DenseNetwork(const LayerSource& source)
    : up_(source.loader, {kFfnUp}, source.layer), down_(source.loader, kFfnDown, source.layer) {}

void DenseNetwork::Forward(const Pass& pass, const float* norm) const {
  const Activations up = up_(pass, norm), gated = up.Columns(0, down_.inputs());
  // Gates and values in unlike formats come out side by side.
  if (up.columns > gated.columns) pass.device.Run(kernels::Swiglu{up, gated});
  down_(pass, gated);
}

MixtureOfExperts::MixtureOfExperts(const LayerSource& source)
    : router_(source.loader.Matrix(kRouter, source.layer)),
      op_{.per_token = source.shape.experts().per_token(),
          .renormalize = source.shape.experts().renormalize(),
          .first_expert = source.shard.experts().begin(),
          .up = source.loader.Matrix(kExpertsUp, source.layer),
          .down = source.loader.Matrix(kExpertsDown, source.layer),
          .shared_up = source.loader.Matrix(kFfnUp, source.layer),
          .shared_down = source.loader.Matrix(kFfnDown, source.layer)} {}

void MixtureOfExperts::Forward(const Pass& pass, const float* norm) const {
  const Activations in = pass.stream.Normed();
  const kernels::Matrix<float> logits = pass.workspace.router.Rows(0, in.rows);
  pass.stream.AddAndNorm(norm, kernels::LinearToFloat{pass.batch.phase, in, router_, logits});
  kernels::Experts op = op_;
  op.phase = pass.batch.phase;
  op.in = in;
  op.router = logits;
  op.out = pass.stream.Share();
  pass.device.Run(op);
}

Layer::Layer(const LayerSource& source)
    : mixer_norm_(source.loader.Vector(kMixerNorm, source.layer)),
      mixer_(IsAttention(source) ? Mixer(GatedAttention(source)) : Mixer(GatedDeltaNet(source))),
      feed_forward_norm_(source.loader.Vector(kFfnNorm, source.layer)),
      feed_forward_(source.shape.has_experts() ? FeedForward(MixtureOfExperts(source))
                                               : FeedForward(DenseNetwork(source))) {}

int Layer::widest() const {
  const auto widest = [](const auto& block) { return block.widest(); };
  return std::max(std::visit(widest, mixer_), std::visit(widest, feed_forward_));
}

void Layer::Forward(const Pass& pass) const {
  std::visit([&](const auto& block) { block.Forward(pass, mixer_norm_); }, mixer_);
  std::visit([&](const auto& block) { block.Forward(pass, feed_forward_norm_); }, feed_forward_);
}

void Layer::Remember(const Pass& pass) const { std::get<GatedAttention>(mixer_).Remember(pass, mixer_norm_); }

}  // namespace mekong::worker
