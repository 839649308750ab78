// The vision tower: from one medium's patches to the embeddings of its tokens. Every rank holds all of it and
// takes some of the patches, so the only exchange is that of each block's keys and values.
#pragma once

#include <vector>

#include "proto/model.pb.h"
#include "worker/residual_stream.h"
#include "worker/weight_loader.h"

namespace mekong::worker {

// Consecutive patches that go through a block together.
struct PatchSlab {
  kernels::Batch batch;  // one segment, whose position counts the medium's patches
  const kernels::RopePosition* places;
  kernels::Matrix<const float> rotation;
  kernels::Matrix<float> residual;
  Activations normed;  // dense
  Activations embeddings;

  // Memory that all slabs share, for a first intermediate result and a second.
  kernels::Bf16* first;
  kernels::Bf16* second;
  Activations First(int columns) const { return {first, batch.rows, columns, columns}; }
  Activations Second(int columns) const { return {second, batch.rows, columns, columns}; }
};

// This rank's part of one medium.
struct TowerPass {
  kernels::Device& device;
  const Group& group;
  kernels::MakePatches image;  // with the fields that no slab changes
  int patches;                 // on all ranks
  kernels::Cache cache;        // the keys and values of one block, in consecutive pages
  int pages_each;              // for each rank
  std::vector<PatchSlab> slabs;
};

class BiasedLinear {
 public:
  BiasedLinear(WeightLoader& loader, checkpoint::Parameter parameter, int block = 0)
      : weight_(loader.Matrix(parameter, block)), bias_(loader.Bias(parameter, block)) {}

  int outputs() const { return weight_.shape.rows; }
  const float* bias() const { return bias_; }
  Activations WithoutBias(kernels::Device& device, Activations in, Activations out) const;
  Activations operator()(kernels::Device& device, Activations in, Activations out,
                         kernels::Gelu gelu = kernels::Gelu::kNone) const;

 private:
  kernels::Weight weight_;
  const float* bias_;
};

class LayerNorm {
 public:
  LayerNorm(WeightLoader& loader, checkpoint::Parameter parameter, int block = 0)
      : weight_(loader.Vector(parameter, block)), bias_(loader.Bias(parameter, block)) {}

  // Adds linear(in) to the slab's residual, and norms that into slab.normed. Overwrites slab.Second.
  void After(kernels::Device& device, const BiasedLinear& linear, Activations in,
             const PatchSlab& slab) const;

 private:
  const float* weight_;
  const float* bias_;
};

class VisionBlock {
 public:
  VisionBlock(WeightLoader& loader, int block);

  int widest() const;
  // The slabs arrive normed by input_norm(), and leave normed by `next`.
  const LayerNorm& input_norm() const { return attention_norm_; }
  void Forward(const TowerPass& pass, const LayerNorm& next) const;

 private:
  void Remember(const TowerPass& pass, const PatchSlab& slab) const;
  Activations Attend(const TowerPass& pass, const PatchSlab& slab) const;

  LayerNorm attention_norm_;
  BiasedLinear query_, key_value_, out_;
  LayerNorm ffn_norm_;
  BiasedLinear up_, down_;
};

class VisionTower {
 public:
  VisionTower(WeightLoader& loader, const wire::ModelShape::Vision& vision);

  // The most columns that it needs of a slab's First and Second.
  int widest() const;
  void Forward(const TowerPass& pass) const;

 private:
  void EmbedPatches(const TowerPass& pass, const PatchSlab& slab) const;
  void Merge(kernels::Device& device, const PatchSlab& slab) const;

  BiasedLinear patch_;
  const float* places_;
  int position_side_;
  std::vector<VisionBlock> blocks_;
  LayerNorm merger_norm_;
  BiasedLinear merger_up_, merger_down_;
};

}  // namespace mekong::worker
