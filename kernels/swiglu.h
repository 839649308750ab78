#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/hidden_rows.h"

namespace mekong::kernels {

// out = silu(gate) * value, for gates and values whose formats no SwiGLU weight holds together.
struct Swiglu {
  Matrix<const Bf16> in;  // the gates, then the values
  Matrix<Bf16> out;       // may be the gates

  int64_t items() const { return int64_t{out.rows} * (out.columns / RowPiece::kColumns); }
  MEKONG_HOST_DEVICE void operator()(int64_t item) const {
    const int pieces = out.columns / RowPiece::kColumns, row = item / pieces, piece = item % pieces;
    const auto* own = reinterpret_cast<const RowPiece*>(in[row]) + piece;
    const RowPiece gates = own[0];
    RowPiece values = own[pieces];
    for (int i = 0; i < RowPiece::kColumns; ++i) {
      const float gate = ToFloat(gates.values[i]);
      values.values[i] = ToBf16(gate / (1 + expf(-gate)) * ToFloat(values.values[i]));
    }
    reinterpret_cast<RowPiece*>(out[row])[piece] = values;
  }
};

}  // namespace mekong::kernels
