// Divides a model among ranks. Nothing else divides by their number.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/cache_layout.h"
#include "kernels/types.h"
#include "proto/model.pb.h"

namespace mekong::parallel {

// Any number of ranks up to the query heads. Ranges are contiguous, in rank order and as even as possible.
absl::StatusOr<wire::ShardPlan> Plan(const wire::ModelShape& shape, int ranks);

// The MTP layer's KV heads come after those of the other attention layers.
kernels::CacheLayout CacheLayoutOf(const wire::ModelShape& shape, const wire::Shard& shard);
kernels::HeadMap AttentionHeads(const wire::ModelShape& shape, const wire::Shard& shard);
kernels::HeadMap GatedDeltaHeads(const wire::ModelShape& shape, const wire::Shard& shard);

inline int Size(const wire::Range& range) { return range.end() - range.begin(); }

}  // namespace mekong::parallel
