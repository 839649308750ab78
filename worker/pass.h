// What the layers share during one forward pass.
#pragma once

#include <cstdint>
#include <span>

#include "absl/log/check.h"
#include "kernels/device.h"
#include "worker/residual_stream.h"

namespace mekong::worker {

// Memory that every layer reuses, for as many rows as a pass can have.
struct Workspace {
  Activations projected;  // as wide as the widest projection
  Activations mixed;      // only as wide as a mixer's heads or a hidden row
  kernels::Matrix<float> router;
};

// Embeddings that take the place of some consecutive rows' tokens.
struct MediaRows {
  int first_row;
  kernels::Matrix<const kernels::Bf16> embeddings;
};

struct Pass {
  kernels::Device& device;
  ResidualStream& stream;
  Workspace workspace;
  kernels::Batch batch;
  kernels::Cache cache;
  const int32_t* tokens;                  // [rows]
  kernels::Matrix<const float> rotation;  // [rows, ...]
  std::span<const MediaRows> media;

  // A block's first intermediate result, and its second.
  Activations Projected(int columns) const { return View(workspace.projected, columns); }
  Activations Mixed(int columns) const { return View(workspace.mixed, columns); }

  void Multiply(Activations in, const kernels::Weight& weight, Activations out) const {
    device.Run(kernels::Linear{batch.phase, in, weight, out});
  }

  Activations View(Activations room, int columns) const {
    CHECK(batch.rows <= room.rows && columns <= room.columns) << "the workspace is too small";
    return {room.data, batch.rows, columns, kernels::RoundUp(columns, 64)};
  }
};

}  // namespace mekong::worker
