// Runs the vision tower on one medium at a time, in slices, and keeps the embeddings where it is told to. Its
// memory is its own, so any other work may come between two slices.
#pragma once

#include <cstdint>

#include "proto/step.pb.h"
#include "worker/vision_tower.h"

namespace mekong::worker {

class MediaEncoder {
 public:
  // Sets memory aside for the largest medium.
  MediaEncoder(kernels::Device& device, const Group& group, Arena& arena, const VisionTower& tower,
               const wire::ModelShape& shape, int max_model_len);

  // The ops of the largest medium, for Device::ReserveScratch.
  void Measure() const;
  void Prepare(Staging& staging) const;

  void Encode(const wire::Encoding& slice, Staging& staging);
  Activations Embeddings(int first_row, int rows) const;

 private:
  struct Progress {
    parallel::TowerPlan plan;
    kernels::MakePatches image;
    Activations out;
    int next_unit = 0;
  };

  void Begin(const wire::Encoding& slice, Staging& staging);
  int FirstPatch(const parallel::TowerPlan& plan) const;
  // This rank's patches in so many of its pages, which may be none.
  int Patches(const parallel::TowerPlan& plan, int first_page, int pages) const;
  void RunSlab(const Progress& medium, int pages) const;
  void Exchange(parallel::TowerPlan::Kind finished) const;

  kernels::Device& device_;
  const Group& group_;
  const VisionTower& tower_;
  wire::ModelShape::Vision vision_;
  parallel::TowerPlan largest_;
  Progress current_;
  int head_size_;  // before padding

  uint8_t* pixels_;
  kernels::Cache cache_;
  int32_t* pages_;
  float* frequencies_;
  int32_t* axes_;
  // For this rank's patches.
  kernels::RopePosition* places_;
  kernels::Matrix<float> rotation_;
  kernels::Matrix<float> residual_;
  Activations normed_;
  // For one slab.
  kernels::Segment* segment_;
  const int32_t* segment_of_row_;  // zeros
  kernels::Bf16* first_;
  kernels::Bf16* second_;

  Activations embeddings_;
};

}  // namespace mekong::worker
