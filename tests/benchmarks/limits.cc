#include "tests/benchmarks/limits.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/log/check.h"
#include "absl/log/log.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/thread_pool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tests/benchmarks/limits.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::benchmarks::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

void ReadAll(const uint8_t* data, int64_t bytes) {
  constexpr hn::ScalableTag<uint8_t> kU8;
  auto sum = hn::Zero(kU8);
  for (const uint8_t* end = data + bytes; data < end; data += 64) {
    __builtin_prefetch(data + 4096, 0, 0);
    HWY_UNROLL(4) for (size_t i = 0; i < 64; i += hn::MaxLanes(kU8)) sum ^= hn::Load(kU8, data + i);
  }
  hwy::PreventElision(hn::ReduceMax(kU8, sum));
}

// Multiplies in registers alone, with the widest instruction that takes bf16 values. Returns the FLOPs done.
double MultiplyInRegisters(float seed) {
  constexpr hn::ScalableTag<float> kF32;
  constexpr int kChains = HWY_REGISTERS * 3 / 4, kRounds = 1 << 18;
  const auto factor = hn::Set(kF32, seed);
  hn::Vec<decltype(kF32)> sums[kChains];
  HWY_UNROLL(24) for (int i = 0; i < kChains; ++i) sums[i] = hn::Set(kF32, seed + i);
  for (int round = 0; round < kRounds; ++round) {
    HWY_UNROLL(24) for (auto& sum : sums) {
#if HWY_NATIVE_DOT_BF16
      const auto pairs = hn::BitCast(hn::ScalableTag<hwy::bfloat16_t>(), factor);
      auto unused = sum;
      sum = hn::ReorderWidenMulAccumulate(kF32, pairs, pairs, sum, unused);
#else
      sum = hn::MulAdd(factor, factor, sum);
#endif
    }
  }
  HWY_UNROLL(24) for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  hwy::PreventElision(hn::ReduceSum(kF32, sums[0]));
  return 2.0 * kRounds * kChains * hn::MaxLanes(kF32) * (HWY_NATIVE_DOT_BF16 ? 2 : 1);
}

}  // namespace
}  // namespace mekong::benchmarks::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
ABSL_FLAG(int, threads, mekong::kernels::cpu::UsableCores(), "Threads in all");
ABSL_FLAG(double, seconds, 1, "How long to repeat each row");
ABSL_FLAG(std::vector<std::string>, only, {}, "Run only the rows whose names contain one of these");
ABSL_FLAG(std::string, instructions, "", "An instruction set other than the host's best, such as AVX2");

namespace mekong::benchmarks {
namespace {

HWY_EXPORT(ReadAll);
HWY_EXPORT(MultiplyInRegisters);

double Seconds(absl::FunctionRef<void()> job) {
  const auto start = std::chrono::steady_clock::now();
  job();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

const uint8_t* Probe() {
  static const uint8_t* const kData = [] {
    void* data = mmap(nullptr, kProbeBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    PCHECK(data != MAP_FAILED);
    madvise(data, kProbeBytes, MADV_HUGEPAGE);
    return static_cast<uint8_t*>(std::memset(data, 1, kProbeBytes));
  }();
  return kData;
}

double MeasureBandwidth(kernels::cpu::ThreadPool& pool) {
  constexpr int64_t kPiece = 2 << 20;
  return kProbeBytes / Seconds([&] {
           pool.Run(kProbeBytes / kPiece,
                    [&](int64_t i, int) { HWY_DYNAMIC_DISPATCH(ReadAll)(Probe() + i * kPiece, kPiece); });
         });
}

double MeasureFlops(kernels::cpu::ThreadPool& pool) {
  std::vector<double> flops(16 * pool.threads());
  const double seconds = Seconds([&] {
    pool.Run(flops.size(),
             [&](int64_t i, int) { flops[i] = HWY_DYNAMIC_DISPATCH(MultiplyInRegisters)(0.7f + i); });
  });
  return flops[0] * flops.size() / seconds;
}

}  // namespace

void Start(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  Probe();
  const std::string name = absl::GetFlag(FLAGS_instructions);
  if (name.empty()) return;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    if (hwy::TargetName(target) == name) return hwy::SetSupportedTargetsForTest(target);
  }
  LOG(QFATAL) << "This host or build lacks the instruction set " << name;
}

bool Wanted(const std::string& name) {
  const std::vector<std::string> parts = absl::GetFlag(FLAGS_only);
  return parts.empty() ||
         std::ranges::any_of(parts, [&](const auto& part) { return absl::StrContains(name, part); });
}

double BestSeconds(absl::FunctionRef<void()> job, absl::FunctionRef<void()> prepare) {
  double best = INFINITY, total = 0;
  for (int runs = 0; runs < 2 || total < absl::GetFlag(FLAGS_seconds); ++runs) {
    prepare();
    const double seconds = Seconds(job);
    best = std::min(best, seconds);
    total += seconds;
  }
  return best;
}

void Table::Add(const std::string& name, double seconds, Work work, int64_t tokens) {
  rows_.push_back({name, seconds, work, tokens});
  kernels::cpu::ThreadPool pool(absl::GetFlag(FLAGS_threads));
  for (int run = 0; run < 2; ++run) {
    bytes_per_second_ = std::max(bytes_per_second_, MeasureBandwidth(pool));
    flops_per_second_ = std::max(flops_per_second_, MeasureFlops(pool));
  }
}

void Table::Print() const {
  absl::PrintF("%s, %d threads: %.1f GB/s, %.0f GFLOP/s\n\n",
               hwy::TargetName(hwy::SupportedAndGeneratedTargets().front()), absl::GetFlag(FLAGS_threads),
               bytes_per_second_ / 1e9, flops_per_second_ / 1e9);
  absl::PrintF("%-44s %10s %10s %10s %6s  %s\n", "", "tokens/s", "ms", "floor ms", "share", "set by");
  for (const Row& row : rows_) {
    const double memory = row.work.bytes / bytes_per_second_, compute = row.work.flops / flops_per_second_;
    const double floor = std::max(memory, compute);
    absl::PrintF("%-44s %10.1f %10.3f %10.3f %5.0f%%  %s\n", row.name, row.tokens / row.seconds,
                 row.seconds * 1e3, floor * 1e3, 100 * floor / row.seconds,
                 memory > compute ? "memory" : "FLOPs");
  }
}

}  // namespace mekong::benchmarks
#endif
