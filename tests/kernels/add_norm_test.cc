#include <array>
#include <cmath>
#include <vector>

#include "tests/kernels/op_test.h"

namespace mekong::kernels {
namespace {

constexpr float kEpsilon = 1e-6f;

class AddNormTest : public OpTest {
 protected:
  void ExpectReference(int rows, int columns, int ranks, bool restart, float deviation = 1) {
    SCOPED_TRACE(testing::Message() << rows << " rows, " << columns << " columns, " << ranks << " ranks");
    const int count = rows * columns;
    const std::vector<Bf16> partials = NormalBf16(ranks * count, deviation);
    const std::vector<float> weight = Normal(columns, 0.5f, 1);
    std::vector<float> residual = restart ? std::vector<float>(count) : Normal(count, deviation);
    const Matrix<Bf16> partial = Upload(partials, ranks * rows, columns);
    const AddNorm op = {
        .partial = partial.Rows(0, rows),
        .ranks = ranks,
        .rank_stride = rows * partial.stride,
        .residual = restart ? Poisoned<float>(rows, columns) : Upload(residual, rows, columns),
        .restart = restart,
        .weight = Upload(weight),
        .epsilon = kEpsilon,
        .out = Poisoned<Bf16>(rows, columns)};
    RunOp(op);

    for (int i = 0; i < ranks * count; ++i) residual[i % count] += ToFloat(partials[i]);
    std::vector<float> expected;
    for (int row = 0; row < rows; ++row) {
      const float* x = &residual[row * columns];
      double squares = 0;
      for (int i = 0; i < columns; ++i) squares += double{x[i]} * x[i];
      for (int i = 0; i < columns; ++i)
        expected.push_back(x[i] / std::sqrt(squares / columns + kEpsilon) * weight[i]);
    }
    EXPECT_TRUE(AllNear(Download(op.residual), residual, 0, 0));
    EXPECT_TRUE(AllNear(ToFloats(Download(op.out)), expected, 0, 0x1p-8f + 1e-5f));
    EXPECT_TRUE(GapsArePoison(op.residual));
    EXPECT_TRUE(GapsArePoison(op.out));
  }
};

TEST_F(AddNormTest, AddsRanksInOrder) {
  ExpectReference(1, 64, 1, /*restart=*/false);
  ExpectReference(19, 576, 3, /*restart=*/false);
  ExpectReference(2, 5120, 8, /*restart=*/false);
  ExpectReference(0, 64, 2, /*restart=*/false);
}

TEST_F(AddNormTest, RestartIgnoresTheResidual) { ExpectReference(3, 192, 2, /*restart=*/true); }

TEST_F(AddNormTest, EpsilonCountsForSmallValues) {
  ExpectReference(2, 128, 1, /*restart=*/false, /*deviation=*/1e-3f);
}

TEST_F(AddNormTest, RowDoesNotDependOnItsBatch) {
  constexpr int kRows = 21, kColumns = 1024;
  const Matrix<Bf16> partial = Upload(NormalBf16(kRows * kColumns), kRows, kColumns);
  const float* weight = Upload(Normal(kColumns));
  const auto last_row = [&](int rows) {
    const Matrix<Bf16> out = Poisoned<Bf16>(rows, kColumns);
    RunOp(AddNorm{.partial = partial.Rows(kRows - rows, rows),
                  .residual = Poisoned<float>(rows, kColumns),
                  .restart = true,
                  .weight = weight,
                  .epsilon = kEpsilon,
                  .out = out});
    return Download(out.Rows(rows - 1, 1));
  };
  EXPECT_TRUE(SameBits(last_row(1), last_row(kRows)));
}

// As a router, a gate projection and an input projection would be.
TEST_F(AddNormTest, FusedWithAProductGivesTheBitsOfTheTwoOps) {
  for (const WeightShape& shape : {WeightShape{37, 2304}, WeightShape{8, 64}, WeightShape{700, 320},
                                   WeightShape{768, 384, 1, /*swiglu=*/true, kFp8Format}}) {
    const Weight weight = RandomWeight(shape).weight;
    const int columns = shape.columns;
    const float* norm_weight = Upload(Normal(columns));
    for (const int rows : {1, 3, 9}) {
      SCOPED_TRACE(testing::Message() << rows << " rows, " << shape.rows << " by " << columns);
      const Matrix<Bf16> partial = Upload(NormalBf16(2 * rows * columns), 2 * rows, columns);
      const std::vector<float> residual = Normal(rows * columns);
      // Twice, so that the second starts from what the first left.
      const auto run = [&]<class Out>(bool fused, Matrix<Out> out) {
        const AddNorm norm = {.partial = partial.Rows(0, rows),
                              .ranks = 2,
                              .rank_stride = rows * partial.stride,
                              .residual = Upload(residual, rows, columns),
                              .weight = norm_weight,
                              .epsilon = kEpsilon,
                              .out = Poisoned<Bf16>(rows, columns)};
        const LinearOf<Out> linear = {Phase::kDecode, norm.out, weight, out};
        for (int i = 0; i < 2; ++i) fused ? RunOp(Fused{norm, linear}) : (RunOp(norm), RunOp(linear));
        EXPECT_TRUE(GapsArePoison(out));
        return std::array{Download(norm.residual), ToFloats(Download(norm.out)), ToFloats(Download(out))};
      };
      const auto results = [&](bool fused) {
        return shape.rows == 37 ? run(fused, Poisoned<float>(rows, shape.outputs()))
                                : run(fused, Poisoned<Bf16>(rows, shape.outputs()));
      };
      const auto together = results(true), apart = results(false);
      for (size_t i = 0; i < apart.size(); ++i)
        EXPECT_TRUE(SameBits(together[i], apart[i])) << "result " << i;
    }
  }
}

}  // namespace
}  // namespace mekong::kernels
