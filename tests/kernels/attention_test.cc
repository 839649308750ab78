#include "kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "tests/kernels/mixer_reference.h"
#include "tests/kernels/mixer_test.h"

namespace mekong::kernels {
namespace {

// Queries, softmax weights and outputs may each be rounded to bf16.
constexpr double kTolerance = 0.02;

class AttentionTest : public MixerTest, public testing::WithParamInterface<Phase> {
 protected:
  // The cache has two layers, and passes use the second unless told.
  void Start(const AttentionLayer& layer, int slots, int tokens, bool normed = true) {
    layer_ = layer;
    if (normed) {
      layer_.q_norm = Normal(layer.head_size, 0.5, 1.4);
      layer_.k_norm = Normal(layer.head_size, 0.5, 1.4);
    }
    cache_ = MakeCache({.kv_heads = std::max(2 * layer.heads.shared_heads, 1), .head_size = layer.head_size},
                       slots, tokens);
  }

  Rows Sequence(int tokens) { return RandomRows(tokens, layer_.columns()); }

  Attention AppendOnly(Phase phase, const std::vector<Piece>& pieces, int layer = 1) {
    Rows rotation;
    for (const Piece& piece : pieces) {
      for (int i = 0; i < piece.rows; ++i) rotation.push_back(layer_.Rotation(piece.position + i));
    }
    return {.batch = MakeBatch(phase, pieces),
            .cache = cache_,
            .layer = layer,
            .heads = layer_.heads,
            .qkv = Inputs(pieces),
            .gated = layer_.gated,
            .q_norm = layer_.q_norm.empty() ? nullptr : Upload(layer_.q_norm),
            .k_norm = layer_.k_norm.empty() ? nullptr : Upload(layer_.k_norm),
            .epsilon = layer_.epsilon,
            .rotation = Upload(Flatten(rotation), rotation.size(), 2 * layer_.rotated_pairs),
            .first_key = layer_.first_key};
  }

  std::vector<Rows> Pass(const std::vector<Piece>& pieces) {
    Attention op = AppendOnly(GetParam(), pieces);
    op.out = Poisoned<Bf16>(op.batch.rows, layer_.heads.heads * layer_.head_size);
    RunMixer(op, op.qkv);
    return Outputs(op.out, pieces);
  }

  double Error(const Rows& actual, const Rows& sequence, int first_row = 0) {
    return WorstHeadError(actual, ReferenceAttention(layer_, sequence, first_row), layer_.head_size);
  }

  // After a context that was only appended.
  void ExpectReference(int context, int rows) {
    const Rows sequence = Sequence(context + rows);
    RunOp(AppendOnly(Phase::kPrefill, {{0, &sequence, 0, context}}));
    EXPECT_LT(Error(Pass({{0, &sequence, context, rows}})[0], sequence, context), kTolerance);
  }

  AttentionLayer layer_;
  Cache cache_;
};

TEST_P(AttentionTest, MatchesReferenceAtEveryLength) {
  const std::vector<int> lengths = {1, 2, 3, 7, 63, 64, 65, 300};
  Start({.heads = {2, 1, 2, 0}}, lengths.size(), 300);
  std::vector<Rows> sequences(lengths.size());
  std::vector<Piece> pieces;
  for (int slot = 0; slot < lengths.size(); ++slot) {
    sequences[slot] = Sequence(lengths[slot]);
    pieces.push_back({slot, &sequences[slot], 0, lengths[slot]});
  }
  const std::vector<Rows> out = Pass(pieces);
  for (int slot = 0; slot < lengths.size(); ++slot) {
    EXPECT_LT(Error(out[slot], sequences[slot]), kTolerance) << lengths[slot] << " tokens";
  }
}

TEST_P(AttentionTest, MatchesReferenceForEveryKindOfHead) {
  struct Kind {
    int head_size, rotated_pairs;
    bool gated, normed;
  };
  for (const Kind kind : {Kind{256, 32, true, true}, Kind{256, 48, false, true}, Kind{128, 64, false, true},
                          Kind{128, 16, true, false}, Kind{64, 32, false, false}}) {
    SCOPED_TRACE(testing::Message() << kind.head_size << " with " << kind.rotated_pairs << " pairs");
    Start({{2, 1, 2, 0}, kind.head_size, kind.gated, kind.rotated_pairs}, 1, 140, kind.normed);
    for (const int rows : {1, 12, 70}) ExpectReference(64, rows);
  }
}

TEST_P(AttentionTest, MatchesReferenceForUnevenShares) {
  for (const HeadMap heads : {HeadMap{3, 3, 1, 0}, HeadMap{3, 2, 2, 1}, HeadMap{5, 3, 3, 2},
                              HeadMap{8, 2, 6, 2}, HeadMap{1, 1, 8, 5}, HeadMap{3, 2, 8, 7},
                              HeadMap{8, 1, 8, 0}, HeadMap{17, 2, 16, 0}, HeadMap{40, 1, 40, 0}}) {
    SCOPED_TRACE(testing::PrintToString(heads));
    Start({.heads = heads}, 1, 70);
    for (const int rows : {1, 3, 6}) ExpectReference(64, rows);
  }
}

TEST_P(AttentionTest, RankWithoutHeadsWritesNothing) {
  Start({.heads = {0, 0, 8, 0}}, 1, 3, /*normed=*/false);
  const Rows sequence = Sequence(3);
  EXPECT_EQ(Pass({{0, &sequence, 0, 3}})[0], Rows(3));
}

TEST_P(AttentionTest, HiddenKeyIsNeverRead) {
  Start({.heads = {2, 1, 2, 0}, .first_key = 1}, 2, 70);
  Rows sequence = Sequence(70);
  const Rows expected = ReferenceAttention(layer_, sequence);
  std::fill(sequence[0].end() - 2 * layer_.head_size, sequence[0].end(), NAN);
  const std::vector<Rows> out = Pass({{0, &sequence, 0, 70}, {1, &sequence, 0, 1}});
  EXPECT_LT(WorstHeadError(out[0], expected, layer_.head_size), kTolerance);
  EXPECT_EQ(out[0][0], expected[0]);
  EXPECT_EQ(out[1][0], expected[0]);
}

TEST_P(AttentionTest, LayersKeepTheirOwnKeys) {
  Start({.heads = {2, 2, 1, 0}}, 1, 65);
  const Rows sequence = Sequence(65), other = Sequence(65);
  RunOp(AppendOnly(GetParam(), {{0, &sequence, 0, 64}}));
  RunOp(AppendOnly(GetParam(), {{0, &other, 0, 65}}, /*layer=*/0));
  EXPECT_LT(Error(Pass({{0, &sequence, 64, 1}})[0], sequence, 64), kTolerance);
}

TEST_P(AttentionTest, HugeScoresStayFinite) {
  Start({.heads = {1, 1, 1, 0}}, 1, 200);
  for (float& weight : layer_.q_norm) weight *= 1000;
  const Rows sequence = Sequence(200);
  EXPECT_TRUE(std::ranges::all_of(Flatten(Pass({{0, &sequence, 0, 200}})[0]),
                                  [](float x) { return std::abs(x) < 10; }));
}

TEST_P(AttentionTest, SameBitsInAnyBatchAndAnyCuts) {
  const std::vector<int> cuts = GetParam() == Phase::kPrefill
                                    ? std::vector{64, 128, 9}
                                    : std::vector{1, 1, 2, 58, 4, 6, 55, 1, 1, 3, 5, 64};
  for (const int head_size : {64, 256}) {
    Start({.heads = {head_size == 64 ? 7 : 1, head_size == 64 ? 2 : 1, 6, 0}, .head_size = head_size}, 4,
          201);
    const Rows sequence = Sequence(201), other = Sequence(5);
    const Rows whole = Pass({{0, &sequence, 0, 201}})[0];
    ProjectInputs(layer_.columns());
    Rows pieced;
    for (const int rows : cuts) {
      const Piece piece{1, &sequence, static_cast<int>(pieced.size()), rows};
      Append(pieced, rows % 2 ? Pass({piece})[0] : Pass({{2, &other, 0, 3}, piece, {3, &other, 0, 1}})[1]);
    }
    EXPECT_TRUE(SameBits(Flatten(pieced), Flatten(whole))) << "head size " << head_size;
  }
}

TEST_P(AttentionTest, RowsOverwriteThoseThatWereUndone) {
  Start({.heads = {2, 1, 2, 0}}, 2, 70);
  const Rows sequence = Sequence(66), undone(70, std::vector<float>(layer_.columns(), NAN));
  const Rows expected = Slice(Pass({{0, &sequence, 0, 66}})[0], 64, 2);
  Pass({{1, &sequence, 0, 64}});
  RunOp(AppendOnly(GetParam(), {{1, &undone, 64, 6}}));
  EXPECT_TRUE(SameBits(Flatten(Pass({{1, &sequence, 64, 2}})[0]), Flatten(expected)));
}

// So long that a backend's splits of the keys each hold several pages.
constexpr int kLongContext = 74 * kPageTokens;

TEST_P(AttentionTest, LongContextMatchesReference) {
  Start({.heads = {2, 1, 2, 0}}, 1, kLongContext + 70);
  for (const int rows : {2, 70}) ExpectReference(kLongContext, rows);
}

// Rounding to bf16 hides most changes in the order of a sum. So all keys weigh the same and huge values
// cancel, which leaves outputs that are made of rounding errors.
TEST_P(AttentionTest, LongContextIsSummedInOneOrder) {
  constexpr int kRows = 70;
  Start({.heads = {2, 1, 2, 0}}, 1, kLongContext + kRows);
  Rows sequence = Sequence(kLongContext + kRows);
  const int values = layer_.columns() - layer_.head_size, keys = values - layer_.head_size;
  for (auto& row : sequence) std::fill(row.begin() + keys, row.begin() + values, 0);
  for (int t = 0; t < kLongContext / 2; ++t) {
    for (int i = values; i < layer_.columns(); ++i) {
      sequence[t][i] = std::ldexp(sequence[t][i], random()() % 24);
      sequence[kLongContext / 2 + t][i] = -sequence[t][i];
    }
  }
  RunOp(AppendOnly(Phase::kPrefill, {{0, &sequence, 0, kLongContext}}));
  const Rows many = Pass({{0, &sequence, kLongContext, kRows}})[0];
  const int first = GetParam() == Phase::kPrefill ? 64 : 62;
  for (const int rows : {1, 4}) {
    EXPECT_TRUE(SameBits(Flatten(Pass({{0, &sequence, kLongContext + first, rows}})[0]),
                         Flatten(Slice(many, first, rows))));
  }
}

using BidirectionalAttentionTest = AttentionTest;

TEST_F(BidirectionalAttentionTest, EveryRowSeesEveryKeyInAnyCuts) {
  for (const auto& [size, tokens] : {std::pair(64, 4), std::pair(64, 324), std::pair(128, 132)}) {
    Start({.heads = {2, 2, 1, 0},
           .head_size = size,
           .gated = false,
           .rotated_pairs = size / 2,
           .causal = false},
          1, tokens, /*normed=*/false);
    const Rows sequence = Sequence(tokens);
    Rows queries = sequence;
    for (auto& row : queries) row.resize(2 * size);
    RunOp(AppendOnly(Phase::kPrefill, {{0, &sequence, 0, tokens}}));
    const auto attend = [&](int first, int rows) {
      const std::vector<Piece> pieces = {{0, &queries, first, rows}};
      Attention op = AppendOnly(Phase::kPrefill, pieces);
      op.all_keys = sequence.size();
      op.out = Poisoned<Bf16>(rows, op.qkv.columns);
      RunOp(op);
      return Outputs(op.out, pieces)[0];
    };
    const Rows whole = attend(0, tokens);
    EXPECT_LT(Error(whole, sequence), kTolerance) << tokens << " tokens";
    Rows pieced;
    for (int first = 0; first < tokens; first += 64)
      Append(pieced, attend(first, std::min(64, tokens - first)));
    EXPECT_TRUE(SameBits(Flatten(pieced), Flatten(whole))) << tokens << " tokens";
  }
}

TEST_F(BidirectionalAttentionTest, ShortHeadsCountAsPaddedWithZeros) {
  constexpr int kTokens = 140, kSize = 128, kShort = 96;
  Start({.heads = {2, 2, 1, 0},
         .head_size = kSize,
         .gated = false,
         .rotated_pairs = kShort / 2,
         .causal = false},
        1, kTokens, /*normed=*/false);
  const auto pad = [](Rows rows) {
    for (auto& row : rows) {
      for (int end = row.size(); end > 0; end -= kShort) row.insert(row.begin() + end, kSize - kShort, 0);
    }
    return rows;
  };
  const Rows sequence = RandomRows(kTokens, 6 * kShort);
  const std::vector<Piece> pieces = {{0, &sequence, 0, kTokens}};
  Attention op = AppendOnly(Phase::kPrefill, pieces);
  op.short_size = kShort;
  RunOp(op);
  op.all_keys = kTokens;
  op.out = Poisoned<Bf16>(kTokens, 2 * kShort);
  RunOp(op);
  EXPECT_LT(Error(pad(Outputs(op.out, pieces)[0]), pad(sequence)), kTolerance);
}

INSTANTIATE_TEST_SUITE_P(, AttentionTest, testing::Values(Phase::kPrefill, Phase::kDecode),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace mekong::kernels
