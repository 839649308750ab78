// The blocks of a layer, written once for every device and number of ranks. Each norms the residual stream
// with the weight `norm`, and writes its share of an update to it.
#pragma once

#include <variant>

#include "proto/model.pb.h"
#include "worker/parallel_linear.h"

namespace mekong::worker {

// What a layer is built from.
struct LayerSource {
  WeightLoader& loader;
  const wire::ModelShape& shape;
  const wire::Shard& shard;
  int layer;
};

class GatedAttention {
 public:
  explicit GatedAttention(const LayerSource& source);

  int widest() const { return qkv_.outputs(); }
  void Forward(const Pass& pass, const float* norm) const;
  // Only stores the rows' keys and values.
  void Remember(const Pass& pass, const float* norm) const;

 private:
  void Attend(const Pass& pass, Activations qkv, Activations out) const;

  QKVParallelLinear qkv_;
  RowParallelLinear out_;
  kernels::Attention op_;  // with the fields that no pass changes
};

class GatedDeltaNet {
 public:
  explicit GatedDeltaNet(const LayerSource& source);

  int widest() const { return in_.outputs(); }
  void Forward(const Pass& pass, const float* norm) const;

 private:
  ColumnParallelLinear in_;
  RowParallelLinear out_;
  kernels::GatedDelta op_;
};

class DenseNetwork {
 public:
  explicit DenseNetwork(const LayerSource& source);

  int widest() const { return up_.outputs(); }
  void Forward(const Pass& pass, const float* norm) const;

 private:
  ColumnParallelLinear up_;
  RowParallelLinear down_;
};

class MixtureOfExperts {
 public:
  explicit MixtureOfExperts(const LayerSource& source);

  int widest() const { return 0; }
  void Forward(const Pass& pass, const float* norm) const;

 private:
  kernels::Weight router_;
  kernels::Experts op_;
};

class Layer {
 public:
  explicit Layer(const LayerSource& source);

  // The most columns that it needs of the workspace.
  int widest() const;
  void Forward(const Pass& pass) const;
  // An attention layer stores the rows' keys and values, and computes nothing more.
  void Remember(const Pass& pass) const;

 private:
  using Mixer = std::variant<GatedAttention, GatedDeltaNet>;
  using FeedForward = std::variant<DenseNetwork, MixtureOfExperts>;

  const float* mixer_norm_;
  Mixer mixer_;
  const float* feed_forward_norm_;
  FeedForward feed_forward_;
};

}  // namespace mekong::worker
