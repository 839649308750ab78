#pragma once

#include <algorithm>
#include <random>
#include <string>

#include "kernels/vision.h"
#include "proto/model.pb.h"
#include "proto/step.pb.h"

namespace mekong::benchmarks {

inline constexpr int kTokenSide = kernels::kMergeSide * kernels::kPatchSide;

// A square of noise at the start of a prompt, under a key that no cache has seen.
inline wire::Medium NewImage(int pixels_a_side) {
  static int made = 0;
  wire::Medium image;
  image.set_rows(pixels_a_side / kTokenSide);
  image.set_columns(image.rows());
  image.set_key(std::to_string(++made));
  image.mutable_pixels()->resize(pixels_a_side * pixels_a_side * kernels::kColors);
  std::ranges::generate(*image.mutable_pixels(), std::minstd_rand());
  image.mutable_mean()->resize(kernels::kColors, 0.5f);
  image.mutable_deviation()->resize(kernels::kColors, 0.5f);
  return image;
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
