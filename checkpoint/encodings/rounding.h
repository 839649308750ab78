// Rounds weights to codes and scales.
#pragma once

#include "checkpoint/encodings/encoding.h"

namespace mekong::checkpoint {

// To FP8, or to integers scaled by kHalf32 or kNested16. A block's result depends on nothing outside it, and
// a kHalf32 group's likewise; every processor gives the same. Values that are not finite give such a scale.
void RoundRows(kernels::Matrix<const float> values, const CodedRows& out);

}  // namespace mekong::checkpoint
