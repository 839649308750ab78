// What only the CPU backend has: its threads, its scratch memory and its reading of the host.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/host.h"

namespace mekong::kernels::cpu {
namespace {

using namespace std::chrono_literals;

TEST(ThreadPoolTest, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 9}) {
    ThreadPool pool(threads);
    for (int loop = 0; loop < 5000; ++loop) {
      std::vector<int> runs(loop % 41);
      pool.Run(runs.size(), [&](int64_t task, int thread) { runs[task] += thread < threads; });
      ASSERT_EQ(runs, std::vector<int>(runs.size(), 1));
    }
  }
}

TEST(ThreadPoolTest, LikelyNextStaysWithinAThreadsRun) {
  const ThreadPool pool(3);
  const auto all_next = [&](int count) {
    std::vector<int> next(count);
    for (int task = 0; task < count; ++task) next[task] = pool.LikelyNext(task, count);
    return next;
  };
  EXPECT_EQ(all_next(2), std::vector({0, 1}));
  EXPECT_EQ(all_next(8), std::vector({1, 1, 3, 4, 4, 6, 7, 7}));
}

TEST(ThreadPoolTest, SleepsWhenIdleAndWakesForWork) {
  ThreadPool pool(3);
  for (int round = 0; round < 2; ++round) {
    // No task ends until all three have a thread.
    std::atomic<int> started = 0;
    pool.Run(3, [&](int64_t, int) {
      for (++started; started < 3;) std::this_thread::yield();
    });
    std::this_thread::sleep_for(50ms);
    const std::clock_t before = std::clock();
    std::this_thread::sleep_for(100ms);
    EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 50);
  }
}

TEST(ScratchTest, KeepsWhatWasTakenAsItGrows) {
  Scratch scratch;
  for (int round = 0; round < 2; ++round) {
    std::vector<int*> taken;
    for (int i = 0; i < 12; ++i) std::fill_n(taken.emplace_back(scratch.Take<int>(3 << i)), 3 << i, i);
    for (int i = 0; i < 12; ++i) {
      EXPECT_EQ(reinterpret_cast<uintptr_t>(taken[i]) % 64, 0);
      EXPECT_EQ(std::count(taken[i], taken[i] + (3 << i), i), 3 << i);
    }
    scratch.Reset();
  }
}

int64_t ResidentBytes() {
  int64_t size = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * getpagesize();
}

TEST(CpuDeviceTest, CommitsMemoryAsItIsTouched) {
  const std::unique_ptr<Device> device = MakeDevice(1);
  const int64_t before = ResidentBytes();
  const Buffer buffer = device->Allocate(int64_t{1} << 30, Placement::kSparse).value();
  for (int i = 0; i < 128; ++i) buffer.get()[i << 23] = std::byte{1};
  EXPECT_LT(ResidentBytes() - before, 16 << 20);
  EXPECT_EQ(device->Allocate(int64_t{1} << 60).status().code(), absl::StatusCode::kResourceExhausted);
}

class HostTest : public testing::Test {
 protected:
  HostTest() { Write("proc/meminfo", "MemTotal: 9000 kB\nMemFree: 10 kB\nMemAvailable: 8000 kB\n"); }
  ~HostTest() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& file, const std::string& text) {
    std::filesystem::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << text;
  }

  const std::filesystem::path root_ = testing::TempDir() + "mekong_host_" + std::to_string(getpid());
};

TEST_F(HostTest, WithoutLimits) {
  Write("proc/self/cgroup", "0::/\n");
  Write("sys/fs/cgroup/memory.max", "max\n");
  Write("sys/fs/cgroup/cpu.max", "max 100000\n");
  EXPECT_EQ(AvailableMemory(root_), 8000 * 1024);
  EXPECT_EQ(CoreQuota(root_), INFINITY);
}

TEST_F(HostTest, AnAncestorLimitsAndCachedFilesGiveWay) {
  Write("proc/self/cgroup", "0::/pod/server\n");
  Write("sys/fs/cgroup/pod/server/memory.max", "max\n");
  Write("sys/fs/cgroup/pod/server/cpu.max", "800000 100000\n");
  Write("sys/fs/cgroup/pod/memory.max", "5000\n");
  Write("sys/fs/cgroup/pod/memory.current", "4000\n");
  Write("sys/fs/cgroup/pod/memory.stat", "anon 1000\ninactive_file 2000\nactive_file 500\n");
  Write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  EXPECT_EQ(AvailableMemory(root_), 3500);
  EXPECT_EQ(CoreQuota(root_), 2.5);
}

TEST_F(HostTest, Version1InAContainer) {
  Write("proc/self/cgroup", "4:memory:/docker/1\n3:cpuset:/\n2:cpu,cpuacct:/docker/1\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  Write("sys/fs/cgroup/memory/memory.usage_in_bytes", "4000\n");
  Write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 2000\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(AvailableMemory(root_), 3000);
  EXPECT_EQ(CoreQuota(root_), 3);
}

}  // namespace
}  // namespace mekong::kernels::cpu
