// One task of a product: a block of its rows times one panel.
#pragma once

#include "kernels/cpu/context.h"
#include "kernels/cpu/panel.h"
#include "kernels/cpu/products.h"
#include "kernels/cpu/rounded_rows.h"

namespace mekong::kernels::cpu {

// A thread keeps these rows in its caches, and streams panel after panel past them.
struct Block {
  Product product;                     // of these rows alone, which are in order
  Matrix<const RoundedSlice> rounded;  // in place of the input's values, if the weights are integers
  Stream stream;
};

// Stores the panel's outputs.
void MultiplyBlock(const Block& block, int panel, Scratch& scratch);

}  // namespace mekong::kernels::cpu
