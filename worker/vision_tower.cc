#include "worker/vision_tower.h"

#include <algorithm>

namespace mekong::worker {
namespace {

using enum checkpoint::Parameter;
using kernels::Gelu;

constexpr float kEpsilon = 1e-6f;

// Every column of a head is rotated.
kernels::Attention AttentionOf(const TowerPass& pass, const PatchSlab& slab, Activations qkv) {
  const int heads = pass.cache.layout.kv_heads;
  return {.batch = slab.batch,
          .cache = pass.cache,
          .heads = {.heads = heads, .shared_heads = heads},
          .qkv = qkv,
          .rotation = slab.rotation,
          .short_size = slab.rotation.columns < pass.cache.layout.head_size ? slab.rotation.columns : 0};
}

}  // namespace

Activations BiasedLinear::WithoutBias(kernels::Device& device, Activations in, Activations out) const {
  device.Run(kernels::Linear{kernels::Phase::kPrefill, in, weight_, out});
  return out;
}

Activations BiasedLinear::operator()(kernels::Device& device, Activations in, Activations out,
                                     Gelu gelu) const {
  device.Run(kernels::Fused{kernels::Linear{kernels::Phase::kPrefill, in, weight_, out},
                            kernels::AddBias{out, bias_, gelu}});
  return out;
}

void LayerNorm::After(kernels::Device& device, const BiasedLinear& linear, Activations in,
                      const PatchSlab& slab) const {
  const Activations update = linear.WithoutBias(device, in, slab.Second(linear.outputs()));
  device.Run(
      kernels::AddLayerNorm{update, linear.bias(), slab.residual, weight_, bias_, kEpsilon, slab.normed});
}

VisionBlock::VisionBlock(WeightLoader& loader, int block)
    : attention_norm_(loader, kVisionAttentionNorm, block),
      query_(loader, kVisionQuery, block),
      key_value_(loader, kVisionKeyValue, block),
      out_(loader, kVisionOut, block),
      ffn_norm_(loader, kVisionFfnNorm, block),
      up_(loader, kVisionUp, block),
      down_(loader, kVisionDown, block) {}

int VisionBlock::widest() const { return std::max(query_.outputs() + key_value_.outputs(), up_.outputs()); }

void VisionBlock::Forward(const TowerPass& pass, const PatchSlab& slab, const LayerNorm& next) const {
  ffn_norm_.After(pass.device, out_, Attend(pass, slab), slab);
  next.After(pass.device, down_, up_(pass.device, slab.normed, slab.First(up_.outputs()), Gelu::kTanh), slab);
}

void VisionBlock::Remember(const TowerPass& pass, const PatchSlab& slab) const {
  const Activations qkv = slab.First(query_.outputs() + key_value_.outputs());
  key_value_(pass.device, slab.normed, qkv.Columns(query_.outputs(), key_value_.outputs()));
  pass.device.Run(AttentionOf(pass, slab, qkv));
}

Activations VisionBlock::Attend(const TowerPass& pass, const PatchSlab& slab) const {
  const Activations queries = query_(pass.device, slab.normed, slab.Second(query_.outputs()));
  kernels::Attention op = AttentionOf(pass, slab, queries);
  op.all_keys = pass.patches;
  op.out = slab.First(queries.columns);
  pass.device.Run(op);
  return op.out;
}

VisionTower::VisionTower(WeightLoader& loader, const wire::ModelShape::Vision& vision)
    : patch_(loader, kVisionPatch),
      places_(loader.Vector(kVisionPlaces)),
      position_side_(vision.position_side()),
      merger_norm_(loader, kMergerNorm),
      merger_up_(loader, kMergerUp),
      merger_down_(loader, kMergerDown) {
  for (int block = 0; block < vision.depth(); ++block) blocks_.emplace_back(loader, block);
}

int VisionTower::widest() const { return std::max(kernels::kPatchValues, blocks_.front().widest()); }

void VisionTower::Run(parallel::TowerPlan::Stage stage, const TowerPass& pass, const PatchSlab& slab) const {
  using enum parallel::TowerPlan::Kind;
  const size_t next = stage.block + 1;
  switch (stage.kind) {
    case kEmbed:
      return EmbedPatches(pass, slab);
    case kRemember:
      return blocks_[stage.block].Remember(pass, slab);
    case kAttend:
      return blocks_[stage.block].Forward(pass, slab,
                                          next < blocks_.size() ? blocks_[next].input_norm() : merger_norm_);
    case kMerge:
      return Merge(pass.device, slab);
  }
}

void VisionTower::EmbedPatches(const TowerPass& pass, const PatchSlab& slab) const {
  kernels::MakePatches patches = pass.image;
  patches.places = slab.places;
  patches.out = slab.First(kernels::kPatchValues);
  pass.device.Run(patches);
  pass.device.Run(kernels::EmbedPlaces{places_, position_side_, patches.height / kernels::kPatchSide,
                                       patches.width / kernels::kPatchSide, slab.places, slab.residual});
  blocks_.front().input_norm().After(pass.device, patch_, patches.out, slab);
}

// A token's patches are consecutive rows, which are read as one.
void VisionTower::Merge(kernels::Device& device, const PatchSlab& slab) const {
  const int tokens = slab.embeddings.rows, width = merger_up_.outputs();
  const Activations joined = {slab.normed.data, tokens, width, width};
  merger_down_(device, merger_up_(device, joined, slab.First(width).Rows(0, tokens), Gelu::kErf),
               slab.embeddings);
}

}  // namespace mekong::worker
