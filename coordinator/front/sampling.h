// Checks a request's sampling parameters, and fills in those that it leaves out.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "coordinator/engine/request.h"
#include "proto/inference.pb.h"

namespace mekong::coordinator {

// Sets the sampling, choices and max_tokens of `request`, and draws a seed if there is none.
absl::Status ResolveSampling(const v1::Sampling& asked, const v1::ModelInfo& model, EngineRequest& request);

absl::Status CheckTokenIds(std::string_view field, std::span<const int32_t> ids, int count);

}  // namespace mekong::coordinator
