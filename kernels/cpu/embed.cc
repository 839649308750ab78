#include "kernels/embed.h"

#include <algorithm>

#include "kernels/cpu/packed_weight.h"
#include "kernels/cpu/run.h"

namespace mekong::kernels::cpu {

void Run(const Embed& op, Context& context) {
  context.ParallelFor(op.out.rows, [&](int row, Scratch&) {
    const int64_t index = int64_t{op.tokens[row]} - op.first_token;
    if (index >= 0 && index < op.table.shape.rows) {
      UnpackRow(op.table, index, op.out[row]);
    } else {
      std::fill_n(op.out[row], op.out.columns, Bf16{});
    }
  });
}

}  // namespace mekong::kernels::cpu
