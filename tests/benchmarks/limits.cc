#include "tests/benchmarks/limits.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/log/check.h"
#include "absl/log/log.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/thread_pool.h"
#include "tests/benchmarks/byte_peak.h"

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
ABSL_FLAG(uint16_t, rounds, 3, "Rounds for each row");
ABSL_FLAG(double, seconds, 0.2, "How long to repeat a job in each round");
ABSL_FLAG(std::vector<std::string>, only, {},
          "Run only the rows whose names, less their commas, contain one of these");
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

double MeasureRate(kernels::cpu::ThreadPool& pool, absl::FunctionRef<double(float seed)> multiply) {
  std::vector<double> done(8 * pool.threads());
  const double seconds =
      Seconds([&] { pool.Run(done.size(), [&](int64_t i, int) { done[i] = multiply(0.7f + i); }); });
  return done[0] * done.size() / seconds;
}

Limits Higher(const Limits& a, const Limits& b) {
  return {std::max(a.bytes, b.bytes), std::max(a.flops, b.flops), std::max(a.int8_ops, b.int8_ops)};
}

}  // namespace

Limits MeasureLimits() {
  kernels::cpu::ThreadPool pool(absl::GetFlag(FLAGS_threads));
  const auto floats = [](float seed) { return HWY_DYNAMIC_DISPATCH(MultiplyInRegisters)(seed); };
  Limits limits;
  for (int run = 0; run < 3; ++run) {
    limits = Higher(limits, {MeasureBandwidth(pool), MeasureRate(pool, floats),
                             MeasureRate(pool, MultiplyBytesInRegisters)});
  }
  return limits;
}

double Floor(const Work& work, const Limits& limits) {
  return std::max(work.bytes / limits.bytes, work.flops / limits.flops + work.int8_ops / limits.int8_ops);
}

std::string Bound(const Work& work, const Limits& limits) {
  if (work.bytes / limits.bytes >= Floor(work, limits))
    return absl::StrFormat("%.1f GB/s", limits.bytes / 1e9);
  return work.int8_ops / limits.int8_ops > work.flops / limits.flops
             ? absl::StrFormat("%.0f GOP/s", limits.int8_ops / 1e9)
             : absl::StrFormat("%.0f GFLOP/s", limits.flops / 1e9);
}

void Start(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  QCHECK(absl::GetFlag(FLAGS_rounds) > 0 && absl::GetFlag(FLAGS_threads) > 0)
      << "--rounds and --threads must be positive";
  Probe();
  const std::string name = absl::GetFlag(FLAGS_instructions);
  if (name.empty()) return;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    // Those with higher bits are lesser ones, which some files use instead.
    if (hwy::TargetName(target) == name)
      return hwy::SetSupportedTargetsForTest(hwy::SupportedTargets() & -target);
  }
  LOG(QFATAL) << "This host or build lacks the instruction set " << name;
}

bool Wanted(const std::string& name) {
  const std::vector<std::string> parts = absl::GetFlag(FLAGS_only);
  const std::string plain = absl::StrReplaceAll(name, {{",", ""}});  // commas part the flag's items
  return parts.empty() ||
         std::ranges::any_of(parts, [&](const auto& part) { return absl::StrContains(plain, part); });
}

void Report(const std::string& name, Work work, absl::FunctionRef<void()> job,
            absl::FunctionRef<void()> prepare) {
  struct Round {
    double seconds = INFINITY;
    Limits limits;
    double floor = 0;
  };
  std::vector<Round> rounds(absl::GetFlag(FLAGS_rounds));
  Limits before = MeasureLimits();
  for (Round& round : rounds) {
    for (double total = 0; total <= absl::GetFlag(FLAGS_seconds);) {
      prepare();
      const double seconds = Seconds(job);
      round.seconds = std::min(round.seconds, seconds / work.times);
      total += seconds;
    }
    const Limits after = MeasureLimits();
    round.limits = Higher(before, after);
    round.floor = Floor(work, round.limits);
    before = after;
  }
  std::ranges::sort(rounds, {}, [](const Round& round) { return round.floor / round.seconds; });
  const auto& [seconds, limits, floor] = rounds[rounds.size() / 2];

  static bool first = true;
  if (std::exchange(first, false)) {
    absl::PrintF("%s, %d threads\n%-44s %9s %9s %9s %6s  %s\n",
                 hwy::TargetName(hwy::SupportedAndGeneratedTargets().front()), absl::GetFlag(FLAGS_threads),
                 "", "tokens/s", "ms", "floor ms", "share", "of");
  }
  absl::PrintF("%-44s %9.1f %9.3f %9.3f %5.0f%%  %s\n", name, work.tokens / seconds, seconds * 1e3,
               floor * 1e3, 100 * floor / seconds, Bound(work, limits));
}

}  // namespace mekong::benchmarks
#endif
