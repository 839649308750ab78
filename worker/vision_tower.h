// The vision tower: from one medium's patches to the embeddings of its tokens. Every rank holds all of it and
// takes some of the patches, so the only exchange is that of each block's keys and values.
#pragma once

#include <vector>

#include "parallel/tower_plan.h"
#include "proto/model.pb.h"
#include "worker/residual_stream.h"
#include "worker/weight_loader.h"

namespace mekong::worker {

// Consecutive patches that go through a stage together.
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

// What all the slabs of a medium share.
struct TowerPass {
  kernels::Device& device;
  kernels::MakePatches image;  // with the fields that no slab changes
  int patches;                 // on all ranks
  kernels::Cache cache;        // the keys and values of one block, in consecutive pages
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
  // A slab arrives normed by input_norm(). Once the cache has all slabs' keys and values, Forward leaves it
  // normed by `next`.
  const LayerNorm& input_norm() const { return attention_norm_; }
  void Remember(const TowerPass& pass, const PatchSlab& slab) const;
  void Forward(const TowerPass& pass, const PatchSlab& slab, const LayerNorm& next) const;

 private:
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
  void Run(parallel::TowerPlan::Stage stage, const TowerPass& pass, const PatchSlab& slab) const;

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
