// The ops that each backend implements, only named, so that a change to one recompiles no other's kernel.
#pragma once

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

}  // namespace mekong::kernels
