// Three ranks on one GPU, or on host fibers. Only their own processes touch CUDA, which cannot be forked.
#include <sysexits.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <numeric>
#include <span>
#include <string_view>
#include <thread>

#include "kernels/cuda/device.h"
#include "tests/worker/rank_processes.h"

namespace mekong::parallel {
namespace {

using kernels::Placement;

constexpr int kMostValues = kRanks * 300001;

class Rank {
 public:
  explicit Rank(int rank) : rank_(rank) {
    // NCCL lets ranks share a GPU if it takes them for different hosts.
    setenv("NCCL_HOSTID", absl::StrCat("rank", rank).c_str(), 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_NET", "Socket", 1);
    device_ = kernels::cuda::MakeDevice(0).value();
    sent_ = Allocate(Placement::kCollective);
    received_ = Allocate(Placement::kDevice);
    host_ = Allocate(Placement::kHost);
  }
  ~Rank() { Disconnect(); }

  void Connect(const Rendezvous& rendezvous) {
    ranks_ = rendezvous.ranks;
    communicator_ = ConnectNccl(rendezvous, device_->NativeStream()).value();
    communicator_->Register(sent_, kMostValues * sizeof(int));
  }

  void Disconnect() {
    device_->ForgetRecords();
    communicator_.reset();
  }

  // Each round sends other values, first directly and then from a record.
  absl::Status Exchange(int count, int round) {
    const int64_t bytes = count * sizeof(int);
    const auto first_of = [&](int from) { return round + from * ranks_ * count; };
    std::iota(host_, host_ + ranks_ * count, first_of(rank_));
    const auto work = [&] {
      device_->Copy(sent_, host_, ranks_ * bytes);
      communicator_->AllToAll(sent_, received_, bytes);
      communicator_->AllGather(sent_, bytes);
    };
    round == 0 ? work() : device_->RunRecorded(count, work);

    for (const auto& [values, to] : {std::pair(received_, rank_), {sent_, -1}}) {
      device_->Copy(host_, values, ranks_ * bytes);
      if (absl::Status status = Await(); !status.ok()) return status;
      for (int i = 0; i < ranks_ * count; ++i) {
        const int from = i / count;
        CHECK_EQ(host_[i], first_of(from) + (to < 0 ? from : to) * count + i % count);
      }
    }
    return absl::OkStatus();
  }

  // The kernel lets the collective start early.
  void GatherAfterAKernel() {
    constexpr int kValues = 4;
    const kernels::Matrix<kernels::Bf16> own = {reinterpret_cast<kernels::Bf16*>(sent_ + rank_ * kValues), 1,
                                                2 * kValues};
    for (int i = 0; i < 2; ++i) device_->Run(kernels::CopyRows{.to = own});
    communicator_->AllGather(sent_, kValues * sizeof(int));
    device_->Copy(host_, sent_, ranks_ * kValues * sizeof(int));
    CHECK_OK(Await());
    CHECK_EQ(std::count(host_, host_ + ranks_ * kValues, 0), ranks_ * kValues);
  }

  // More than a stream holds.
  absl::Status Flood() {
    for (int i = 0; i < 2000; ++i) communicator_->AllGather(sent_, 16);
    return Await();
  }

 private:
  int* Allocate(Placement placement) {
    buffers_.push_back(device_->Allocate(kMostValues * sizeof(int), placement).value());
    return reinterpret_cast<int*>(buffers_.back().get());
  }

  absl::Status Await() {
    for (const auto fence = device_->Mark(); communicator_->Check().ok() && !fence->Reached().value();) {
      std::this_thread::yield();
    }
    return communicator_->Check();
  }

  int rank_, ranks_ = 0;
  std::unique_ptr<kernels::Device> device_;
  std::vector<kernels::Buffer> buffers_;
  int *sent_, *received_, *host_;
  std::unique_ptr<Communicator> communicator_;
};

class NcclTest : public testing::Test, protected RankProcesses {
 protected:
  void SetUp() override {
    const pid_t child = fork();
    if (child == 0) _exit(kernels::cuda::DeviceCount() > 0 ? 0 : 1);
    int status = 0;
    waitpid(child, &status, 0);
    if (status != 0) GTEST_SKIP() << "This host lacks the device.";
  }
};

TEST_F(NcclTest, MovesBytesDirectlyAndFromRecords) {
  for (const char* version : {"22809", "23007"}) {
    RunRanks(kRanks, [&](int index) {
      setenv("MEKONG_FIBERS_NCCL", version, 1);
      Rank rank(index);
      rank.Connect(Meeting(index, kRanks));
      for (const int count : {1, 1000, kMostValues / kRanks}) {
        for (int round = 0; round < 3; ++round) CHECK_OK(rank.Exchange(count, round));
      }
      rank.GatherAfterAKernel();
      Meeting(index, kRanks).exchange("").value();  // none leaves while another still reads
    });
  }
}

TEST_F(NcclTest, AnAbortThatHangsEndsTheWorkerSoThatItStartsAgain) {
  if (!std::string_view(program_invocation_short_name).starts_with("fiber")) {
    GTEST_SKIP() << "Ranks that share a GPU get no symmetric kernels.";
  }
  RunRanks(1, [&](int index) {
    if (index == 0) {
      if (const pid_t worker = fork(); worker != 0) {
        int status = 0;
        waitpid(worker, &status, 0);
        CHECK(WIFEXITED(status) && WEXITSTATUS(status) == EX_TEMPFAIL) << status;
        return;
      }
      alarm(20);
    }
    setenv("MEKONG_FIBERS_NCCL", "22809", 1);
    Rank rank(index);
    rank.Connect(Meeting(index, kRanks));
    Meeting(index, kRanks).exchange("").value();
    if (index > 0) raise(SIGSTOP);
    give_up_ = absl::Now() + absl::Milliseconds(300);
    CHECK(!rank.Flood().ok());
  });
}

TEST_F(NcclTest, SurvivorsOfADeadOrFrozenPeerFormAgain) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    RunRanks(kRanks - 1, [&](int index) {
      Rank rank(index);
      rank.Connect(Meeting(index, kRanks));
      for (int round = 0; round < 2; ++round) CHECK_OK(rank.Exchange(1000, round));
      Meeting(index, kRanks).exchange("").value();
      if (index == kRanks - 1) raise(signal);

      give_up_ = absl::Now() + absl::Milliseconds(300);
      CHECK(!(signal == SIGKILL ? rank.Exchange(1000, 2) : rank.Flood()).ok());
      rank.Disconnect();
      give_up_ = absl::InfiniteFuture();
      rank.Connect(Meeting(index, kRanks - 1));
      for (int round = 0; round < 2; ++round) CHECK_OK(rank.Exchange(1000, round));
      Meeting(index, kRanks - 1).exchange("").value();
    });
  }
}

}  // namespace
}  // namespace mekong::parallel
