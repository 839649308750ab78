// The CPU's implementation of each op but the item ops. Ops are only named here, so that a change to one
// recompiles no other's kernel.
#pragma once

#include "kernels/cpu/context.h"
#include "kernels/types.h"

namespace mekong::kernels {

struct AddBias;
struct AddLayerNorm;
struct AddNorm;
struct Attention;
struct Embed;
struct Experts;
struct FindCutoff;
struct GatedDelta;
template <class Out>
struct LinearOf;
struct MakeShortlist;
struct ScoreTokens;

namespace cpu {

void Run(const AddBias& op, Context& context);
void Run(const AddLayerNorm& op, Context& context);
void Run(const AddNorm& op, Context& context);
void Run(const Attention& op, Context& context);
void Run(const Embed& op, Context& context);
void Run(const Experts& op, Context& context);
void Run(const FindCutoff& op, Context& context);
void Run(const GatedDelta& op, Context& context);
void Run(const LinearOf<Bf16>& op, Context& context);
void Run(const LinearOf<float>& op, Context& context);
void Run(const MakeShortlist& op, Context& context);
void Run(const ScoreTokens& op, Context& context);

}  // namespace cpu
}  // namespace mekong::kernels
