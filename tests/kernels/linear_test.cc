#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>
#include <vector>

#include "tests/kernels/linear_reference.h"
#include "tests/kernels/op_test.h"

namespace mekong::kernels {
namespace {

class LinearTest : public OpTest, public testing::WithParamInterface<PhaseAndFormat> {
 protected:
  TestWeight MakeWeight(int outputs, int columns, bool swiglu = false) {
    return RandomWeight({.rows = swiglu ? 2 * outputs : outputs,
                         .columns = columns,
                         .swiglu = swiglu,
                         .format = std::get<1>(GetParam())});
  }

  template <class Out>
  std::vector<float> Multiply(Matrix<const Bf16> in, const TestWeight& weight, int outputs) {
    const Matrix<Out> out = Poisoned<Out>(in.rows, outputs);
    RunOp(LinearOf<Out>{std::get<0>(GetParam()), in, weight.weight, out});
    EXPECT_TRUE(GapsArePoison(out));
    return ToFloats(Download(out));
  }

  template <class Out>
  void ExpectReference(int rows, int outputs, int columns, bool swiglu = false) {
    SCOPED_TRACE(testing::Message() << rows << " rows, " << outputs << " outputs, " << columns << " columns");
    const TestWeight weight = MakeWeight(outputs, columns, swiglu);
    const std::vector<Bf16> in = NormalBf16(rows * columns);
    const std::vector<float> exact = ToFloats(in);
    const bool rounds = RoundsInputs(device(), std::get<0>(GetParam()), weight);
    std::vector<float> expected;
    for (int row = 0; row < rows; ++row) {
      const std::vector<float> out = ReferenceLinear(exact.data() + row * columns, weight, rounds);
      expected.insert(expected.end(), out.begin(), out.end());
    }
    EXPECT_TRUE(AllNear(Multiply<Out>(Upload(in, rows, columns), weight, outputs), expected, SumError(rounds),
                        sizeof(Out) == sizeof(Bf16) ? 0x1p-8f : 0));
  }

  template <class Out>
  void ExpectRowsIndependent(int outputs, int columns, bool swiglu) {
    constexpr int kRows = 131;
    const TestWeight weight = MakeWeight(outputs, columns, swiglu);
    const Matrix<Bf16> in = Upload(NormalBf16(kRows * columns), kRows, columns);
    const std::vector<float> all = Multiply<Out>(in, weight, outputs);
    for (const auto& [first, count] :
         {std::pair(0, 1), {130, 1}, {3, 2}, {9, 3}, {64, 4}, {21, 9}, {50, 17}, {1, 65}}) {
      EXPECT_TRUE(SameBits(Multiply<Out>(in.Rows(first, count), weight, outputs),
                           {all.begin() + first * outputs, all.begin() + (first + count) * outputs}))
          << count << " rows from " << first;
    }
  }
};

TEST_P(LinearTest, MatchesReference) {
  ExpectReference<Bf16>(1, 64, 128);
  ExpectReference<Bf16>(2, 1, 256);
  ExpectReference<Bf16>(5, 131, 384);
  ExpectReference<Bf16>(29, 70, 1152);
  ExpectReference<Bf16>(259, 19, 128);
  if (std::get<1>(GetParam()) == kBf16Format) {
    ExpectReference<Bf16>(3, 33, 64);
    ExpectReference<Bf16>(67, 200, 192);
  }
}

TEST_P(LinearTest, SwigluMatchesReference) {
  ExpectReference<Bf16>(1, 128, 256, /*swiglu=*/true);
  ExpectReference<Bf16>(4, 5, 128, /*swiglu=*/true);
  ExpectReference<Bf16>(35, 75, 128, /*swiglu=*/true);
}

TEST_P(LinearTest, FloatOutputsAreNotRounded) {
  ExpectReference<float>(1, 257, 256);
  ExpectReference<float>(18, 9, 640);
}

TEST_P(LinearTest, EmptyShapes) {
  ExpectReference<Bf16>(3, 70, 0);
  ExpectReference<float>(3, 70, 0);
  ExpectReference<Bf16>(3, 0, 128);
  ExpectReference<Bf16>(3, 0, 128, /*swiglu=*/true);
  ExpectReference<Bf16>(0, 64, 128);
}

// In FP8 this meets every code, the denormal ones too.
TEST_P(LinearTest, IdentityGivesTheWeightsExactly) {
  constexpr int kSize = 128, kOutputs = 130;
  const TestWeight weight = MakeWeight(kOutputs, kSize);
  std::vector<float> identity(kSize * kSize), expected;
  for (int row = 0; row < kSize; ++row) {
    identity[row * kSize + row] = 1;
    for (int output = 0; output < kOutputs; ++output) expected.push_back(weight.Row(0, output)[row]);
  }
  EXPECT_TRUE(
      AllNear(Multiply<float>(Upload(ToBf16s(identity), kSize, kSize), weight, kOutputs), expected, 0, 0));
}

TEST_P(LinearTest, FewerOutputsHaveTheSameBits) {
  constexpr int kRows = 3, kOutputs = 200, kColumns = 512;
  const TestWeight weight = MakeWeight(kOutputs, kColumns);
  const Matrix<Bf16> in = Upload(NormalBf16(kRows * kColumns), kRows, kColumns);
  const std::vector<float> all = Multiply<float>(in, weight, kOutputs);
  for (const int outputs : {1, 64, 77}) {
    std::vector<float> expected;
    for (int row = 0; row < kRows; ++row)
      std::copy_n(&all[row * kOutputs], outputs, std::back_inserter(expected));
    EXPECT_TRUE(SameBits(Multiply<float>(in, weight, outputs), expected)) << outputs << " outputs";
  }
}

TEST_P(LinearTest, NeededOutputsHaveTheSameBits) {
  constexpr int kOutputs = 200, kColumns = 128, kFirst = 131;
  const TestWeight weight = MakeWeight(kOutputs, kColumns);
  const Matrix<Bf16> in = Upload(NormalBf16(kColumns), 1, kColumns), out = Poisoned<Bf16>(1, kOutputs);
  const std::vector<float> all = Multiply<Bf16>(in, weight, kOutputs);
  RunOp(Linear{std::get<0>(GetParam()), in, weight.weight, out, kFirst});
  EXPECT_TRUE(SameBits(ToFloats(Download(out.Columns(kFirst, kOutputs - kFirst))),
                       {all.begin() + kFirst, all.end()}));
}

TEST_P(LinearTest, RowDoesNotDependOnItsBatch) {
  ExpectRowsIndependent<float>(24, 1152, /*swiglu=*/false);
  ExpectRowsIndependent<Bf16>(40, 128, /*swiglu=*/true);
}

TEST_P(LinearTest, NanStaysInItsRow) {
  constexpr int kOutputs = 64, kColumns = 128;
  const TestWeight weight = MakeWeight(kOutputs, kColumns);
  std::vector<Bf16> values = NormalBf16(2 * kColumns);
  values[kColumns + 5] = ToBf16(NAN);
  const Matrix<Bf16> in = Upload(values, 2, kColumns);
  const std::vector<float> out = Multiply<Bf16>(in, weight, kOutputs);
  EXPECT_TRUE(
      SameBits({out.begin(), out.begin() + kOutputs}, Multiply<Bf16>(in.Rows(0, 1), weight, kOutputs)));
  EXPECT_TRUE(std::all_of(out.begin() + kOutputs, out.end(), [](float value) { return std::isnan(value); }));
}

INSTANTIATE_TEST_SUITE_P(Linear, LinearTest, PhasesAndFormats(), PhaseAndFormatName);

using EmbedTest = OpTest;

TEST_F(EmbedTest, GivesHeldRowsAndZerosForOthers) {
  constexpr int kFirstToken = 1000, kColumns = 192;
  const std::vector<int32_t> tokens = {1000, 999, 1149, 1150, 0, 1064, 1064, 1017};
  for (const int held : {150, 0}) {
    const TestWeight table = RandomWeight({.rows = held, .columns = kColumns});
    const Matrix<Bf16> out = Poisoned<Bf16>(tokens.size(), kColumns);
    RunOp(Embed{Upload(tokens), table.weight, kFirstToken, out});

    std::vector<float> expected(tokens.size() * kColumns);
    for (size_t row = 0; row < tokens.size(); ++row) {
      const int index = tokens[row] - kFirstToken;
      if (index >= 0 && index < held) std::copy_n(table.Row(0, index), kColumns, &expected[row * kColumns]);
    }
    EXPECT_TRUE(SameBits(ToFloats(Download(out)), expected));
    EXPECT_TRUE(GapsArePoison(out));
  }
}

}  // namespace
}  // namespace mekong::kernels
