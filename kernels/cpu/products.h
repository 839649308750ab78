// Multiplies activations by packed weights. Sums have one order for any number of rows.
#pragma once

#include <span>
#include <variant>

#include "kernels/batch.h"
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
};

// All in one parallel loop.
void Multiply(std::span<const Product> products, Phase phase, Context& context);

}  // namespace mekong::kernels::cpu
