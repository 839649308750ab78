#include "parallel/planner.h"

#include <algorithm>

#include "gmock/gmock.h"

namespace mekong::parallel {
namespace {

using wire::ModelShape;
using wire::Shard;

ModelShape Shape(int query_heads, int kv_heads, int value_heads, int experts, int ffn_width) {
  ModelShape shape;
  shape.set_vocab_size(248320);
  for (int layer = 0; layer < 64; ++layer) {
    shape.add_layers(layer % 4 == 3 ? ModelShape::ATTENTION : ModelShape::GATED_DELTA);
  }
  shape.mutable_attention()->set_query_heads(query_heads);
  shape.mutable_attention()->set_kv_heads(kv_heads);
  shape.mutable_attention()->set_head_size(256);
  shape.mutable_gated_delta()->set_key_heads(16);
  shape.mutable_gated_delta()->set_value_heads(value_heads);
  shape.mutable_experts()->set_count(experts);
  shape.set_ffn_width(ffn_width);
  return shape;
}

void ExpectEvenCover(const wire::ShardPlan& plan, const wire::Range& (Shard::*part)() const, int total,
                     int block) {
  int next = 0, least = total, most = 0;
  for (const Shard& shard : plan.ranks()) {
    const wire::Range& range = (shard.*part)();
    EXPECT_EQ(range.begin(), next);
    next = range.end();
    EXPECT_TRUE(next % block == 0 || next == total);
    least = std::min(least, kernels::DivideUp(Size(range), block));
    most = std::max(most, kernels::DivideUp(Size(range), block));
  }
  EXPECT_EQ(next, total);
  EXPECT_LE(most - least, 1);
}

void ExpectHoldsWhatItReads(const kernels::HeadMap& map, const wire::Range& heads, const wire::Range& shared,
                            int group) {
  EXPECT_EQ(map.heads, Size(heads));
  for (int head = 0; head < map.heads; ++head) {
    EXPECT_EQ(shared.begin() + map.SharedHead(head), (heads.begin() + head) / group);
  }
  EXPECT_EQ(map.shared_heads, map.heads > 0 ? map.SharedHead(map.heads - 1) + 1 : 0);
}

TEST(Planner, DividesAtEveryDegree) {
  for (const ModelShape& shape : {Shape(24, 4, 48, 0, 17408), Shape(16, 2, 32, 256, 512),
                                  Shape(64, 4, 128, 512, 2048), Shape(32, 2, 16, 6, 448)}) {
    const int query_heads = shape.attention().query_heads(), value_heads = shape.gated_delta().value_heads();
    for (int ranks = 1; ranks <= query_heads; ++ranks) {
      SCOPED_TRACE(ranks);
      const wire::ShardPlan plan = Plan(shape, ranks).value();
      ASSERT_EQ(plan.ranks_size(), ranks);
      ExpectEvenCover(plan, &Shard::query_heads, query_heads, 1);
      ExpectEvenCover(plan, &Shard::value_heads, value_heads, 1);
      ExpectEvenCover(plan, &Shard::experts, shape.experts().count(), 1);
      ExpectEvenCover(plan, &Shard::ffn_columns, shape.ffn_width(), 128);
      ExpectEvenCover(plan, &Shard::vocabulary, shape.vocab_size(), 64);
      for (const Shard& shard : plan.ranks()) {
        ExpectHoldsWhatItReads(AttentionHeads(shape, shard), shard.query_heads(), shard.kv_heads(),
                               query_heads / shape.attention().kv_heads());
        ExpectHoldsWhatItReads(GatedDeltaHeads(shape, shard), shard.value_heads(), shard.key_heads(),
                               value_heads / 16);
        EXPECT_GE(plan.pages_per_state() * shard.page_bytes(),
                  CacheLayoutOf(shape, shard).StateBlocks() * kernels::kStateBlockBytes);
      }
    }
  }
}

TEST(Planner, SizesPagesWithAndWithoutMtp) {
  ModelShape shape = Shape(24, 4, 48, 0, 17408);
  EXPECT_EQ(Plan(shape, 1)->ranks(0).page_bytes(), 64 * 64 * 1024);
  shape.set_mtp(true);
  const Shard shard = Plan(shape, 1)->ranks(0);
  EXPECT_EQ(shard.page_bytes(), 64 * 68 * 1024);
  EXPECT_TRUE(CacheLayoutOf(shape, shard).hidden_row);
}

TEST(Planner, RefusesMoreRanksThanQueryHeads) {
  for (const int ranks : {-1, 0, 25}) {
    EXPECT_THAT(Plan(Shape(24, 4, 48, 0, 17408), ranks).status().message(),
                testing::HasSubstr("from 1 to 24"));
  }
}

}  // namespace
}  // namespace mekong::parallel
