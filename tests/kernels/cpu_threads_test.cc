// What the op suite leaves open: how the CPU divides work among threads, and how it rounds inputs.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/cpu/device.h"
#include "tests/kernels/linear_reference.h"
#include "tests/kernels/op_test.h"

namespace mekong::kernels {
namespace {

using CpuThreadsTest = OpTest;

TEST_F(CpuThreadsTest, AttentionHasTheSameBitsWholeOrInSpans) {
  constexpr int kSequences = 20, kPages = 14, kSize = 64, kHeads = 3;
  constexpr CacheLayout kLayout = {.kv_heads = 1, .head_size = kSize};
  std::vector<Segment> segments(kSequences);
  for (int i = 0; i < kSequences; ++i) segments[i] = {i, 2 * i, /*rows=*/2, /*position=*/255 + 32 * i};
  std::vector<int32_t> pages(kSequences * kPages);
  std::iota(pages.begin(), pages.end(), 0);
  const int rows = 2 * kSequences, columns = (kHeads + 2) * kSize;
  Attention op = {
      .batch = {.rows = rows, .sequences = kSequences, .longest = 2, .segments = segments.data()},
      .cache = {kLayout,
                reinterpret_cast<std::byte*>(Upload(NormalBf16(pages.size() * kLayout.PageBytes() / 2))),
                Upload(pages, kSequences, kPages)},
      .heads = {.heads = kHeads, .shared_heads = 1, .group = kHeads},
      .qkv = Upload(NormalBf16(rows * columns), rows, columns)};

  const auto run = [&](int threads) {
    op.out = Poisoned<Bf16>(rows, kHeads * kSize);
    cpu::MakeDevice(threads)->Run(op);
    return ToFloats(Download(op.out));
  };
  EXPECT_TRUE(AllNear(run(1), run(4), 0, 0));
}

// Each thread rounds the blocks of rows that it comes to, and must not keep them for the next op.
TEST_F(CpuThreadsTest, IntegerProductsHaveTheSameBitsOnAnyThreads) {
  constexpr int kRows = 600, kOutputs = 200, kColumns = 320;
  const TestWeight weight =
      RandomWeight({kOutputs, kColumns, 1, false, {Codes::kInt4, Scaling::kNestedMin32}});
  const Matrix<Bf16> in = Upload(NormalBf16(kRows * kColumns), kRows, kColumns);
  const auto run = [&](int threads) {
    const Matrix<float> out = Poisoned<float>(kRows, kOutputs);
    cpu::MakeDevice(threads)->Run(LinearToFloat{Phase::kPrefill, in, weight.weight, out});
    return Download(out);
  };
  const std::vector<float> first = run(1);
  EXPECT_TRUE(SameBits(run(5), first));
  Write(in[kRows - 1], NormalBf16(kColumns));
  const std::vector<float> changed = run(1);
  EXPECT_NE(changed.back(), first.back());
  EXPECT_TRUE(SameBits(run(2), changed));
}

using CpuRoundingTest = OpTest;

// The inputs' rounding is most of the error of 8-bit weights. Plain rounding to 127 levels is the measure.
TEST_F(CpuRoundingTest, SearchedScalesLeaveLessError) {
  constexpr int kRows = 64, kOutputs = 64, kColumns = 256;
  const TestWeight weight = RandomWeight({kOutputs, kColumns, 1, false, {Codes::kInt8, Scaling::kHalf32}});
  const std::vector<float> in = ToFloats(NormalBf16(kRows * kColumns));
  std::vector<float> plain = in;
  for (auto group = plain.begin(); group != plain.end(); group += 32) {
    const auto [least, most] = std::minmax_element(group, group + 32);
    const float step = std::max(-*least, *most) / 127;
    std::for_each_n(group, 32, [&](float& value) { value = std::nearbyint(value / step) * step; });
  }
  const Matrix<float> out = Poisoned<float>(kRows, kOutputs);
  RunOp(LinearToFloat{Phase::kDecode, Upload(ToBf16s(in), kRows, kColumns), weight.weight, out});
  double ours = 0, of_plain = 0;
  for (int row = 0; row < kRows; ++row) {
    const std::vector<float> exact = ReferenceLinear(&in[row * kColumns], weight, false);
    const std::vector<float> rounded = ReferenceLinear(&plain[row * kColumns], weight, false);
    for (int i = 0; i < kOutputs; ++i) {
      ours += std::pow(out[row][i] - exact[i], 2);
      of_plain += std::pow(rounded[i] - exact[i], 2);
    }
  }
  EXPECT_LT(ours, 0.9 * of_plain);
}

}  // namespace
}  // namespace mekong::kernels
