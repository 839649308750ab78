// The formats in which a rank holds its parameters, and the memory that they take.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "checkpoint/tensor_table.h"
#include "kernels/weight.h"
#include "proto/model.pb.h"

namespace mekong::checkpoint {

// Consecutive slices of a matrix parameter that share a weight.
struct Piece {
  kernels::WeightShape shape;
  std::span<const Slice> slices;
};

// In a format that holds all its tensors, or else rounded to bf16.
Piece AsOnePiece(const Declaration& declaration, const StoredTensors& stored);

// One for each change of format if the declaration is divisible. A SwiGLU's two are plain matrices.
std::vector<Piece> PiecesOf(const Declaration& declaration, const StoredTensors& stored);

// Without a device's padding.
int64_t DenseBytes(const kernels::WeightShape& shape);

// What a rank's weights will take once loaded.
int64_t WeightBytes(const wire::ModelShape& shape, const wire::Shard& shard, const StoredTensors& stored,
                    absl::FunctionRef<int64_t(const kernels::WeightShape&)> matrix_bytes = DenseBytes);

}  // namespace mekong::checkpoint
