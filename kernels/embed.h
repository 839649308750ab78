#pragma once

#include <cstdint>

#include "kernels/types.h"
#include "kernels/weight.h"

namespace mekong::kernels {

// out[row] = table[tokens[row] - first_token], or zeros where another rank holds the token.
struct Embed {
  const int32_t* tokens;
  Weight table;  // bf16 or integers, packed like any weight so that a tied output head shares it
  int first_token;
  Matrix<Bf16> out;
};

}  // namespace mekong::kernels
