// The one place that names the stored tensors, gives their shapes, and says which parts a rank takes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/parameter.h"
#include "checkpoint/stored_tensor.h"
#include "proto/model.pb.h"

namespace mekong::checkpoint {

// Consecutive rows of a stored tensor.
struct Slice {
  std::string tensor;
  std::vector<int64_t> shape;  // of the whole tensor
  Span rows;
  int matrix = 0;   // which of the rank's experts it belongs to
  int64_t gap = 0;  // rows of zeros that follow
};

// One rank's part of a parameter: the slices' rows in order, cut to `columns`.
struct Declaration {
  enum class Kind {
    kLinear,       // a matrix that stays quantised if it is stored so
    kSwiglu,       // likewise
    kLookup,       // likewise, unless that is FP8
    kPlainMatrix,  // always bf16
    kVector,       // fp32, with the columns outermost
    kNormFromOne,  // a vector to which 1 is added
    kTable,        // fp32, row by row
  };

  Parameter parameter;
  int layer;
  Kind kind;
  Span columns;
  std::vector<Slice> slices;
  int rows = 0;  // of each matrix
  int matrices = 1;
  Padding column_padding;
  bool divisible = false;  // the model can multiply by a weight for each format among the slices
  bool bias = false;       // it is the parameter's bias

  int64_t PaddedColumns() const { return column_padding(columns.count); }
  int64_t VectorBytes() const { return sizeof(float) * rows * columns.count; }
  bool IsVector() const {
    return kind == Kind::kVector || kind == Kind::kNormFromOne || kind == Kind::kTable;
  }
};

// What the names of the vision tower's tensors start with; nothing if there are none.
std::optional<std::string> VisionPrefix(const StoredTensors& stored);

bool HasMtp(const StoredTensors& stored);

// Every parameter of a model. The names in `stored` choose among the layouts that are in use; it may be
// empty where only sizes matter. Parameters of the whole model have layer 0.
std::vector<Declaration> DeclareParameters(const wire::ModelShape& shape, const wire::Shard& shard,
                                           const StoredTensors& stored);

}  // namespace mekong::checkpoint
