// Multiplies activations by packed weights. Both phases take this path, since its sums have one order for any
// number of rows.
#pragma once

#include <span>
#include <variant>

#include "kernels/cpu/context.h"
#include "kernels/types.h"
#include "kernels/weight.h"

namespace mekong::kernels::cpu {

// As LinearOf, with one matrix of the weight.
struct Product {
  Matrix<const Bf16> in;
  Weight weight;
  int matrix = 0;
  std::variant<Matrix<Bf16>, Matrix<float>> out;
  int first_needed = 0;
  const int* rows = nullptr;  // if set, the row of `in` for each of `out`
  bool logits = false;
};

// All in one parallel loop.
void Multiply(std::span<const Product> products, Context& context);

}  // namespace mekong::kernels::cpu
