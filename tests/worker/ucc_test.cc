// Each rank is a process, and they meet through files.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <numeric>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "gtest/gtest.h"
#include "parallel/communicator.h"

namespace mekong::parallel {
namespace {

namespace fs = std::filesystem;

constexpr int kRanks = 3;

class UccTest : public testing::TestWithParam<bool> {
 protected:
  UccTest() { fs::create_directory(folder_); }
  ~UccTest() override { fs::remove_all(folder_); }

  std::unique_ptr<Communicator> Connect(int rank, int ranks) {
    const auto exchange = [this, rank, ranks](const std::string& bytes) {
      const auto file = [&, round = rounds_++](int of) { return folder_ / absl::StrCat(round, ".", of); };
      std::ofstream(file(rank) += "~") << bytes;
      fs::rename(file(rank) += "~", file(rank));
      std::vector<std::string> parts;
      for (int of = 0; of < ranks; ++of) {
        while (!fs::exists(file(of))) absl::SleepFor(absl::Milliseconds(1));
        std::ifstream in(file(of));
        parts.emplace_back(std::istreambuf_iterator<char>(in), std::istreambuf_iterator<char>());
      }
      return parts;
    };
    const bool one_host = GetParam();
    if (!one_host) setenv("UCX_TLS", "tcp,self", 1), setenv("UCX_NET_DEVICES", "lo", 1);
    auto communicator =
        ConnectUcc({rank, ranks, one_host, exchange, [this] { return absl::Now() > give_up_; }});
    CHECK_OK(communicator);
    return *std::move(communicator);
  }

  // Expects the first `survivors` ranks to return, and kills the rest.
  void RunRanks(int survivors, const std::function<void(int rank)>& body) {
    std::vector<pid_t> children;
    for (int rank = 0; rank < kRanks; ++rank) {
      if (children.emplace_back(fork()) != 0) continue;
      alarm(30);
      body(rank);
      _exit(0);
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      if (rank >= survivors) kill(children[rank], SIGKILL);
      int status = 0;
      waitpid(children[rank], &status, 0);
      EXPECT_TRUE(rank >= survivors || status == 0) << "rank " << rank << " ended with " << status;
    }
  }

  static void CheckCollectives(Communicator& communicator, int rank, int ranks, int count) {
    std::vector<int> sent(ranks * count), received(ranks * count);
    std::iota(sent.begin(), sent.end(), rank * ranks * count);
    communicator.AllToAll(sent.data(), received.data(), count * sizeof(int));
    communicator.AllGather(sent.data(), count * sizeof(int));
    CHECK_OK(communicator.Check());
    for (int i = 0; i < ranks * count; ++i) {
      const int from = i / count;
      CHECK_EQ(received[i], (from * ranks + rank) * count + i % count);
      CHECK_EQ(sent[i], from * ranks * count + i);
    }
  }

  fs::path folder_ = fs::path(testing::TempDir()) / absl::StrCat("mekong-ucc-", getpid());
  int rounds_ = 0;
  absl::Time give_up_ = absl::InfiniteFuture();
};

TEST_P(UccTest, MovesBytes) {
  RunRanks(kRanks, [&](int rank) {
    const auto communicator = Connect(rank, kRanks);
    for (const int count : {1, 1000, 300001}) CheckCollectives(*communicator, rank, kRanks, count);
  });
}

TEST_P(UccTest, SurvivorsOfADeadOrFrozenPeerFormAgain) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    rounds_ += 1000;
    RunRanks(kRanks - 1, [&](int rank) {
      auto communicator = Connect(rank, kRanks);
      CheckCollectives(*communicator, rank, kRanks, 1000);
      if (rank == kRanks - 1) raise(signal);
      give_up_ = absl::Now() + absl::Milliseconds(300);
      std::vector<char> buffer(kRanks << 20);
      communicator->AllGather(buffer.data(), 1 << 20);
      CHECK(!communicator->Check().ok());
      communicator.reset();
      give_up_ = absl::InfiniteFuture();
      CheckCollectives(*Connect(rank, kRanks - 1), rank, kRanks - 1, 1000);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Transports, UccTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "SharedMemory" : "Tcp"; });

}  // namespace
}  // namespace mekong::parallel
