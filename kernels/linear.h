#pragma once

#include "kernels/batch.h"
#include "kernels/types.h"
#include "kernels/weight.h"

namespace mekong::kernels {

// out = in * weight^T, summed in fp32; for a SwiGLU weight, silu(gate) * value. A weight with no columns
// gives zeros. `out` may have fewer columns than the weight has outputs: only those are computed, with the
// same bits, and nothing past them is written. In prefill, a GPU with FP8 tensor cores rounds each row of
// `in` to FP8, with a scale of its own, before it meets an FP8 weight. For an integer weight, a backend may
// round `in` to integers with a scale for each row and 32 columns, or each exact weight to bf16.
template <class Out>
struct LinearOf {
  Phase phase;
  Matrix<const Bf16> in;
  Weight weight;
  Matrix<Out> out;
  int first_needed = 0;  // a backend may leave out the outputs before this one
};

using Linear = LinearOf<Bf16>;
using LinearToFloat = LinearOf<float>;  // logits; never SwiGLU

}  // namespace mekong::kernels
