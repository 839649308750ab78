#include "parallel/planner.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/choose_token.h"
#include "kernels/weight.h"

namespace mekong::parallel {
namespace {

constexpr int kVocabularyBlock = 64;

// A rank's share of `total` items, cut at multiples of `block`. The first ranks take the blocks left over.
wire::Range Share(int total, int block, int rank, int ranks) {
  const int blocks = kernels::DivideUp(total, block);
  const auto start = [&](int r) {
    return std::min(total, block * (r * (blocks / ranks) + std::min(r, blocks % ranks)));
  };
  wire::Range range;
  range.set_begin(start(rank));
  range.set_end(start(rank + 1));
  return range;
}

// The KV or key heads that `heads` read, when `group` neighbours share one.
wire::Range SharedHeads(const wire::Range& heads, int group) {
  wire::Range range;
  range.set_begin(heads.begin() / group);
  range.set_end(Size(heads) > 0 ? kernels::DivideUp(heads.end(), group) : range.begin());
  return range;
}

int AttentionGroup(const wire::ModelShape& shape) {
  return shape.attention().query_heads() / shape.attention().kv_heads();
}

int GatedDeltaGroup(const wire::ModelShape& shape) {
  const auto& gdn = shape.gated_delta();
  return gdn.key_heads() > 0 ? gdn.value_heads() / gdn.key_heads() : 1;
}

kernels::HeadMap MapHeads(const wire::Range& heads, const wire::Range& shared, int group) {
  return {
      .heads = Size(heads), .shared_heads = Size(shared), .group = group, .offset = heads.begin() % group};
}

}  // namespace

absl::StatusOr<wire::ShardPlan> Plan(const wire::ModelShape& shape, int ranks) {
  const int query_heads = shape.attention().query_heads();
  const int most =
      std::min({query_heads, kernels::DivideUp(shape.vocab_size(), kVocabularyBlock), kernels::kMaxRanks});
  if (ranks < 1 || ranks > most) {
    return absl::InvalidArgumentError(absl::StrCat("cannot divide this model among ", ranks, " ranks: with ",
                                                   query_heads, " query heads and ", shape.vocab_size(),
                                                   " tokens, it takes from 1 to ", most));
  }
  wire::ShardPlan plan;
  for (int rank = 0; rank < ranks; ++rank) {
    wire::Shard& shard = *plan.add_ranks();
    *shard.mutable_query_heads() = Share(query_heads, 1, rank, ranks);
    *shard.mutable_kv_heads() = SharedHeads(shard.query_heads(), AttentionGroup(shape));
    *shard.mutable_value_heads() = Share(shape.gated_delta().value_heads(), 1, rank, ranks);
    *shard.mutable_key_heads() = SharedHeads(shard.value_heads(), GatedDeltaGroup(shape));
    *shard.mutable_experts() = Share(shape.experts().count(), 1, rank, ranks);
    *shard.mutable_ffn_columns() = Share(shape.ffn_width(), kernels::kScaleBlock, rank, ranks);
    *shard.mutable_vocabulary() = Share(shape.vocab_size(), kVocabularyBlock, rank, ranks);

    const kernels::CacheLayout layout = CacheLayoutOf(shape, shard);
    shard.set_page_bytes(layout.PageBytes());
    plan.set_pages_per_state(std::max(plan.pages_per_state(), layout.StatePages()));
  }
  return plan;
}

kernels::CacheLayout CacheLayoutOf(const wire::ModelShape& shape, const wire::Shard& shard) {
  const int gdn_layers = std::ranges::count(shape.layers(), wire::ModelShape::GATED_DELTA);
  const int kv_layers = shape.layers_size() - gdn_layers + shape.mtp();
  return {.kv_heads = kv_layers * Size(shard.kv_heads()),
          .head_size = shape.attention().head_size(),
          .value_heads = gdn_layers * Size(shard.value_heads()),
          .hidden_row = shape.mtp()};
}

kernels::HeadMap AttentionHeads(const wire::ModelShape& shape, const wire::Shard& shard) {
  return MapHeads(shard.query_heads(), shard.kv_heads(), AttentionGroup(shape));
}

kernels::HeadMap GatedDeltaHeads(const wire::ModelShape& shape, const wire::Shard& shard) {
  return MapHeads(shard.value_heads(), shard.key_heads(), GatedDeltaGroup(shape));
}

}  // namespace mekong::parallel
