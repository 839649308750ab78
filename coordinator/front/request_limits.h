// Limits that both fronts state.
#pragma once

#include <cstddef>

#include "coordinator/engine/request.h"  // kMaxChoices

namespace mekong::coordinator {

inline constexpr size_t kMaxBodyBytes = 128 << 20;
inline constexpr size_t kMaxRequestBytes = 32 << 20;  // apart from images and videos
inline constexpr int kMaxAlternatives = 20;

}  // namespace mekong::coordinator
