// Runs the vision tower on media, and caches their embeddings. Every rank is asked for the same media in the
// same order, so all agree on what is cached.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "proto/step.pb.h"
#include "worker/vision_tower.h"

namespace mekong::worker {

class MediaEncoder {
 public:
  // Sets memory aside for a medium of `max_tokens`.
  MediaEncoder(kernels::Device& device, const Group& group, Arena& arena, const VisionTower& tower,
               const wire::ModelShape& shape, int max_tokens);

  // The ops of the largest medium, for Device::ReserveScratch.
  void Measure() const;
  void Prepare(Staging& staging) const;

  // A row for each token, on every rank. They last until the next call.
  Activations Embeddings(const wire::Medium& medium, Staging& staging);
  // Leaves it as a rank that has just started has it, so that both evict alike.
  void Forget() {
    cached_.clear();
    next_row_ = 0;
  }

 private:
  // Rows of `ring_`.
  struct Entry {
    std::string key;
    int first_row;
    int rows;
  };

  // Ranks take whole pages of patches, so the last ranks may get fewer or none.
  int PatchesEach(int tokens) const;
  int PaddedTokens(int tokens) const { return group_.ranks * PatchesEach(tokens) / kernels::kMergedPatches; }

  const Entry& Insert(const std::string& key, int rows);
  TowerPass Lay(int tokens, Activations out) const;
  void Encode(const wire::Medium& medium, Activations out, Staging& staging) const;

  kernels::Device& device_;
  const Group& group_;
  const VisionTower& tower_;
  int max_tokens_;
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
  kernels::Segment* segments_;  // one a slab
  // For one slab.
  const int32_t* segment_of_row_;  // zeros
  kernels::Bf16* first_;
  kernels::Bf16* second_;

  Activations ring_;
  int next_row_ = 0;
  std::vector<Entry> cached_;
};

}  // namespace mekong::worker
