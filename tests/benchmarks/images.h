#pragma once

#include <algorithm>
#include <random>

#include "kernels/vision.h"
#include "parallel/tower_plan.h"
#include "proto/model.pb.h"
#include "proto/step.pb.h"

namespace mekong::benchmarks {

inline constexpr int kTokenSide = kernels::kMergeSide * kernels::kPatchSide;

// All of the tower, for a square of noise at the start of a prompt.
inline wire::Encoding EncodeNoise(const wire::ModelShape& shape, int ranks, int pixels_a_side) {
  wire::Encoding encoding;
  wire::Medium& image = *encoding.mutable_medium();
  image.set_rows(pixels_a_side / kTokenSide);
  image.set_columns(image.rows());
  image.mutable_mean()->resize(kernels::kColors, 0.5f);
  image.mutable_deviation()->resize(kernels::kColors, 0.5f);
  encoding.mutable_pixels()->resize(pixels_a_side * pixels_a_side * kernels::kColors);
  std::ranges::generate(*encoding.mutable_pixels(), std::minstd_rand());
  encoding.set_end(parallel::TowerPlan(shape.vision(), ranks, image.rows() * image.columns()).units());
  return encoding;
}

// Of the tower's products, with no padding counted.
inline double TowerFlops(const wire::ModelShape& shape, int tokens) {
  const double width = shape.vision().width(), merged = kernels::kMergedPatches * width;
  const double patches = kernels::kMergedPatches * tokens;
  const double block = width * (4 * width + 2 * shape.vision().ffn_width() + 2 * patches);
  return 2 * patches * (kernels::kPatchValues * width + shape.vision().depth() * block) +
         2 * tokens * merged * (merged + shape.hidden_size());
}

}  // namespace mekong::benchmarks
