// What is particular to the CUDA device, and the shapes that reach each of its product kernels.
#include <algorithm>
#include <array>
#include <thread>
#include <vector>

#include "gmock/gmock.h"
#include "tests/kernels/linear_reference.h"
#include "tests/kernels/op_test.h"

namespace mekong::kernels {
namespace {

using testing::HasSubstr;

class CudaTest : public OpTest {
 protected:
  // A real GPU gets shapes that fill it. The fibers' few multiprocessors are filled by small ones.
  int Size(int on_fibers, int on_gpu) {
    return device().Name().find("fibers") != std::string::npos ? on_fibers : on_gpu;
  }

  Matrix<Bf16> RandomRows(int rows, int columns) { return Upload(NormalBf16(rows * columns), rows, columns); }
};

TEST_F(CudaTest, RunningOutOfMemorySaysHowMuchAndHarmsNothing) {
  const absl::Status status = device().Allocate(int64_t{1} << 40).status();
  EXPECT_TRUE(absl::IsResourceExhausted(status));
  EXPECT_THAT(status.message(), HasSubstr("1024.00 GiB more are needed"));
  EXPECT_EQ(Download(Upload<int>({7}), 1), std::vector<int>{7});
}

TEST_F(CudaTest, RecordsAreReplayedOnNewContents) {
  int *from = Poisoned<int>(1), *to = Poisoned<int>(1), recorded = 0;
  for (const int value : {1, 2, 3}) {
    Write(from, {value});
    device().RunRecorded(0, [&] { ++recorded, device().Copy(to, from, sizeof(int)); });
    EXPECT_EQ(Download(to, 1)[0], value);
  }
  EXPECT_EQ(recorded, 1);
}

TEST_F(CudaTest, OnlyTheLeastUsedRecordsAreForgotten) {
  int* values = Poisoned<int>(2);
  std::vector<int> recorded(2000);
  const auto run = [&](int key) {
    device().RunRecorded(key, [&] { ++recorded[key], device().Copy(values, values + 1, sizeof(int)); });
  };
  for (size_t key = 1; key < recorded.size(); ++key) run(0), run(key);
  run(1);
  EXPECT_EQ(recorded[0], 1);
  EXPECT_EQ(recorded[1], 2);
}

TEST_F(CudaTest, ThreadsPackMoreThanTheStagingBufferHolds) {
  constexpr int kRows = 2 * 2100, kColumns = 1024;
  std::vector<Bf16> values(kRows * kColumns);
  std::ranges::generate(values, [i = 0]() mutable { return Bf16{static_cast<uint16_t>(i++ % 32003)}; });
  const WeightShape shape = {kRows, kColumns};
  const Weight table = {shape, Poisoned<std::byte>(device().WeightBytes(shape))};
  const auto pack = [&](int first) {
    device().Pack(table, {0, first, kRows / 2, &values[first * kColumns]});
  };
  std::jthread other(pack, kRows / 2);
  pack(0);
  other.join();

  for (const int token : {0, 2047, 2048, 2099, 2100, kRows - 1}) {
    const Matrix<Bf16> out = Poisoned<Bf16>(1, kColumns);
    RunOp(Embed{Upload<int32_t>({token}), table, 0, out});
    const auto row = values.begin() + token * kColumns;
    EXPECT_TRUE(SameBits(Download(out), {row, row + kColumns})) << token;
  }
}

class CudaProductTest : public CudaTest, public testing::WithParamInterface<PhaseAndFormat> {
 protected:
  Phase phase() const { return std::get<0>(GetParam()); }
  TestWeight MakeWeight(int rows, int columns, int count = 1, bool swiglu = false) {
    return RandomWeight({rows, columns, count, swiglu, std::get<1>(GetParam())});
  }

  // `run(first, count)` gives the outputs of those rows as a batch of their own.
  template <class Run>
  void ExpectSameBits(int rows, Run run) {
    const std::vector<Bf16> all = run(0, rows);
    const int64_t width = all.size() / rows;
    for (const int count : {1, 8, 9, 16, 17, 33, 65}) {
      EXPECT_TRUE(SameBits(run(rows - count, count), {all.end() - count * width, all.end()}))
          << count << " rows";
    }
  }

  void CheckLinear(int rows, int outputs, int columns, bool swiglu) {
    SCOPED_TRACE(testing::Message() << rows << " rows, " << outputs << " outputs, " << columns << " columns");
    const TestWeight weight = MakeWeight(swiglu ? 2 * outputs : outputs, columns, 1, swiglu);
    const Matrix<Bf16> in = RandomRows(rows, columns), out = Poisoned<Bf16>(rows, outputs);
    ExpectSameBits(rows, [&](int first, int count) {
      RunOp(Linear{phase(), in.Rows(first, count), weight.weight, out.Rows(first, count)});
      return Download(out.Rows(first, count));
    });
    const bool rounds = RoundsInputs(device(), phase(), weight);
    for (int row = 0; row < rows; row += rows / 13) {
      const std::vector<float> expected =
          ReferenceLinear(ToFloats(Download(in.Rows(row, 1))).data(), weight, rounds);
      EXPECT_TRUE(AllNear(ToFloats(Download(out.Rows(row, 1))), expected, SumError(rounds), 0x1p-8f))
          << "row " << row;
    }
  }

  Experts MakeExperts(Matrix<const Bf16> in, Matrix<const float> router, int per_token, int width,
                      Matrix<Bf16> out) {
    const int experts = router.columns - 1, hidden = in.columns;
    return {phase(),
            in,
            router,
            per_token,
            /*renormalize=*/true,
            /*first_expert=*/0,
            MakeWeight(2 * width, hidden, experts, true).weight,
            MakeWeight(hidden, width, experts).weight,
            MakeWeight(2 * width, hidden, 1, true).weight,
            MakeWeight(hidden, width).weight,
            out};
  }
};

TEST_P(CudaProductTest, EveryTileAndSplitOfALinearAgrees) {
  // Past a band of tiles, and past the rows that a split weight takes at a time.
  CheckLinear(Size(1100, 4200), Size(250, 4090), Size(256, 4096), /*swiglu=*/false);
  // Sixteen slices in eight groups, and more steps than a pipeline has stages.
  CheckLinear(66, Size(60, 1000), 2048, /*swiglu=*/true);
  // Enough tiles to need no groups.
  if (phase() == Phase::kDecode && Size(0, 1)) CheckLinear(300, 12352, 2048, /*swiglu=*/false);
}

TEST_P(CudaProductTest, StreamedAndSortedExpertsAgree) {
  const int rows = Size(150, 2000), hidden = Size(1024, 2048), experts = Size(3, 32);
  const Matrix<Bf16> in = RandomRows(rows, hidden), out = Poisoned<Bf16>(rows, hidden);
  const Matrix<float> router = Upload(Normal(rows * (experts + 1)), rows, experts + 1);
  Experts op = MakeExperts(in, router, Size(2, 8), Size(128, 512), out);
  ExpectSameBits(rows, [&](int first, int count) {
    op.in = in.Rows(first, count), op.router = router.Rows(first, count), op.out = out.Rows(first, count);
    RunOp(op);
    return Download(op.out);
  });
}

// Kernels start before the ones ahead of them end, which only shows when nothing comes between.
TEST_P(CudaProductTest, OverlappingKernelsGiveWhatSeparateOnesDo) {
  const int hidden = Size(128, 2048), experts = Size(4, 16), layers = Size(2, 20);
  for (const int rows : {2, 20}) {
    const Matrix<Bf16> share = Poisoned<Bf16>(rows, hidden), normed = Poisoned<Bf16>(rows, hidden);
    const Matrix<float> residual = Poisoned<float>(rows, hidden), router = Poisoned<float>(rows, experts + 1);
    const AddNorm norm = {.partial = share,
                          .residual = residual,
                          .weight = Upload(Normal(hidden)),
                          .epsilon = 1e-6f,
                          .out = normed};
    AddNorm first = norm;
    first.partial = RandomRows(rows, hidden), first.restart = true;
    std::vector<Op> ops = {first};
    const std::vector<Op> layer = {
        Linear{phase(), normed, MakeWeight(hidden, hidden).weight, share}, norm,
        LinearToFloat{phase(), normed, MakeWeight(experts + 1, hidden).weight, router},
        MakeExperts(normed, router, 2, 128, share), norm};
    for (int i = 0; i < layers; ++i) ops.insert(ops.end(), layer.begin(), layer.end());

    for (const Op& op : ops) RunOp(op);
    const std::vector<float> expected = Download(residual);
    const auto run_all = [&] {
      for (const Op& op : ops) device().Run(op);
    };
    run_all();
    EXPECT_TRUE(SameBits(Download(residual), expected)) << rows << " rows, queued together";
    device().RunRecorded(rows, run_all);
    EXPECT_TRUE(SameBits(Download(residual), expected)) << rows << " rows, recorded";
  }
}

INSTANTIATE_TEST_SUITE_P(Cuda, CudaProductTest, PhasesAndFormats(), PhaseAndFormatName);

using CudaIntegerTest = CudaProductTest;

TEST_P(CudaIntegerTest, EachWeightIsRoundedOnce) {
  constexpr int kOutputs = 16, kColumns = 192;
  const TestWeight weight = MakeWeight(kOutputs, kColumns);
  std::vector<float> identity(kColumns * kColumns), expected;
  for (int row = 0; row < kColumns; ++row) {
    identity[row * kColumns + row] = 1;
    for (int output = 0; output < kOutputs; ++output) expected.push_back(weight.Row(0, output)[row]);
  }
  const Matrix<float> out = Poisoned<float>(kColumns, kOutputs);
  RunOp(LinearToFloat{phase(), Upload(ToBf16s(identity), kColumns, kColumns), weight.weight, out});
  EXPECT_TRUE(AllNear(Download(out), expected, 0, 0));
}

INSTANTIATE_TEST_SUITE_P(Cuda, CudaIntegerTest, PhasesAndIntegerFormats(), PhaseAndFormatName);

// One row streams its experts, 24 are sorted and streamed, and 40 are tiled. Each projection down is longer
// than what a warp keeps in flight, and ends with half a block.
TEST_F(CudaTest, ExpertsOfMixedFormatsAgreeInEveryKernel) {
  constexpr int kRows = 40, kExperts = 3, kWidth = 448;
  const int hidden = Size(64, 2048);
  const Matrix<Bf16> in = RandomRows(kRows, hidden), out = Poisoned<Bf16>(kRows, hidden);
  const Matrix<float> router = Upload(Normal(kRows * (kExperts + 1)), kRows, kExperts + 1);
  const WeightFormat table = {Codes::kTable4, Scaling::kNested32}, five = {Codes::kInt5, Scaling::kHalfMin32},
                     eight = {Codes::kInt8, Scaling::kZeroPoint32};
  for (const auto& [up, down, shared_up, shared_down] : {std::array{five, kQ4KFormat, kBf16Format, eight},
                                                         {table, kQ6KFormat, eight, five},
                                                         {kQ4KFormat, table, kQ6KFormat, kBf16Format}}) {
    const Weight weights[] = {RandomWeight({2 * kWidth, hidden, kExperts, true, up}).weight,
                              RandomWeight({hidden, kWidth, kExperts, false, down}).weight,
                              RandomWeight({2 * kWidth, hidden, 1, true, shared_up}).weight,
                              RandomWeight({hidden, kWidth, 1, false, shared_down}).weight};
    const auto run = [&](int rows) {
      RunOp(Experts{Phase::kDecode, in.Rows(0, rows), router.Rows(0, rows), /*per_token=*/1,
                    /*renormalize=*/true,
                    /*first_expert=*/0, weights[0], weights[1], weights[2], weights[3], out.Rows(0, rows)});
      return Download(out.Rows(0, rows));
    };
    const std::vector<Bf16> all = run(kRows);
    for (const int rows : {1, 24}) {
      EXPECT_TRUE(SameBits(run(rows), {all.begin(), all.begin() + rows * hidden}))
          << FormatName(down) << ", " << rows << " rows";
    }
  }
}

}  // namespace
}  // namespace mekong::kernels
