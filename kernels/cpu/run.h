// The CPU's implementation of each op but the item ops.
#pragma once

#include "kernels/cpu/context.h"
#include "kernels/op_names.h"
#include "kernels/types.h"

namespace mekong::kernels::cpu {

void Run(const AddBias& op, Context& context);
void Run(const AddLayerNorm& op, Context& context);
void Run(const AddNorm& op, Context& context);
void Run(const Attention& op, Context& context);
void Run(const Embed& op, Context& context);
void Run(const Experts& op, Context& context);
void Run(const FindCutoff& op, Context& context);
void Run(const LinearOf<Bf16>& op, Context& context);
void Run(const LinearOf<float>& op, Context& context);
void Run(const MakeShortlist& op, Context& context);
void Run(const ScoreTokens& op, Context& context);

void RunDecode(const GatedDelta& op, Context& context);
void RunPrefill(const GatedDelta& op, Context& context);

}  // namespace mekong::kernels::cpu
