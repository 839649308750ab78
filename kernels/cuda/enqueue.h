// Each function queues one op's kernels.
#pragma once

#include "kernels/add_norm.h"
#include "kernels/cuda/stream.h"
#include "kernels/fused.h"
#include "kernels/linear.h"
#include "kernels/op_names.h"
#include "kernels/types.h"
#include "kernels/vision.h"

namespace mekong::kernels::cuda {

void Enqueue(const AddBias& op, Stream& stream);
void Enqueue(const AddLayerNorm& op, Stream& stream);
void Enqueue(const AddNorm& op, Stream& stream);
void Enqueue(const Attention& op, Stream& stream);
void Enqueue(const Embed& op, Stream& stream);
void Enqueue(const Experts& op, Stream& stream);
void Enqueue(const FindCutoff& op, Stream& stream);
void Enqueue(const Fused<AddNorm, LinearOf<Bf16>>& op, Stream& stream);
void Enqueue(const Fused<AddNorm, LinearOf<float>>& op, Stream& stream);
void Enqueue(const Fused<LinearOf<Bf16>, AddBias>& op, Stream& stream);
void Enqueue(const GatedDelta& op, Stream& stream);
void Enqueue(const LinearOf<Bf16>& op, Stream& stream);
void Enqueue(const LinearOf<float>& op, Stream& stream);
void Enqueue(const MakeShortlist& op, Stream& stream);
void Enqueue(const ScoreTokens& op, Stream& stream);

}  // namespace mekong::kernels::cuda
