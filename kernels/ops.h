// Every op that a device runs.
#pragma once

#include <concepts>
#include <cstdint>
#include <variant>

#include "kernels/add_norm.h"
#include "kernels/attention.h"
#include "kernels/choose_token.h"
#include "kernels/drafts.h"
#include "kernels/embed.h"
#include "kernels/experts.h"
#include "kernels/fused.h"
#include "kernels/gated_delta.h"
#include "kernels/hidden_rows.h"
#include "kernels/linear.h"
#include "kernels/rotation.h"
#include "kernels/sampling.h"
#include "kernels/sequences.h"
#include "kernels/swiglu.h"
#include "kernels/vision.h"

namespace mekong::kernels {

// A light op that is written once, in its header: a backend calls op(i) for each i below op.items(), in any
// order or all at once. There may be no items.
template <class T>
concept ItemOp = requires(const T& op) {
  { op.items() } -> std::convertible_to<int64_t>;
  op(int64_t{0});
};

using Op =
    std::variant<AddBias, AddLayerNorm, AddNorm, Attention, Embed, Experts, GatedDelta, Linear, LinearToFloat,
                 ScoreTokens, FindCutoff, MakeShortlist, Fused<AddNorm, Linear>,
                 Fused<AddNorm, LinearToFloat>, Fused<Linear, AddBias>,
                 // Item ops.
                 AcceptTokens, BeginDecode, ChooseToken, CopyRows, DraftFromRepeats, EmbedPlaces, FindRepeats,
                 MakePatches, MakeRotation, PreviousHidden, ReadRows, SaveHidden, StoreDrafts, Swiglu>;

}  // namespace mekong::kernels
