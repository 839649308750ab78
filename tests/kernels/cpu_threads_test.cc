// Attention is the one CPU op whose division into tasks follows the number of threads.
#include <numeric>
#include <vector>

#include "kernels/cpu/device.h"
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

}  // namespace
}  // namespace mekong::kernels
