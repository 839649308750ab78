// Limits that both fronts state.
#pragma once

#include <cstddef>

#include "coordinator/engine/request.h"  // kMaxChoices
#include "kernels/sampling.h"

namespace mekong::coordinator {

inline constexpr size_t kMaxBodyBytes = 128 << 20;
inline constexpr size_t kMaxRequestBytes = 32 << 20;  // apart from images and videos
using kernels::kMaxAlternatives;

}  // namespace mekong::coordinator
