#include <sys/socket.h>

#include <csignal>
#include <numeric>

#include "tests/worker/rank_processes.h"

namespace mekong::parallel {
namespace {

class UccTest : public testing::TestWithParam<bool>, protected RankProcesses {
 protected:
  std::unique_ptr<Communicator> Connect(int rank, int ranks) {
    const bool one_host = GetParam();
    if (!one_host) setenv("UCX_TLS", "tcp,self", 1), setenv("UCX_NET_DEVICES", "lo", 1);
    auto communicator = ConnectUcc(Meeting(rank, ranks, one_host));
    CHECK_OK(communicator);
    return *std::move(communicator);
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
};

TEST_P(UccTest, MovesBytes) {
  RunRanks(kRanks, [&](int rank) {
    const auto communicator = Connect(rank, kRanks);
    for (const int count : {1, 1000, 300001}) CheckCollectives(*communicator, rank, kRanks, count);
  });
}

TEST_P(UccTest, SurvivorsOfADeadOrFrozenPeerFormAgain) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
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

using UccLifeTest = UccTest;

TEST_F(UccLifeTest, AProcessLeavesOnlySoManyGroups) {
  RunRanks(2, [&](int rank) {
    if (rank >= 2) return;
    for (int group = 0; group < 32; ++group) CHECK_OK(ConnectUcc(Meeting(rank, 2)));
    CHECK(absl::IsInternal(ConnectUcc(Meeting(rank, 2)).status()));
  });
}

TEST_F(UccLifeTest, OnlyAGroupOfManyHostsOpensPorts) {
  const auto listens = [] {
    for (int file = 0; file < 256; ++file) {
      int listening = 0;
      socklen_t size = sizeof(listening);
      if (getsockopt(file, SOL_SOCKET, SO_ACCEPTCONN, &listening, &size) == 0 && listening) return true;
    }
    return false;
  };
  RunRanks(kRanks, [&](int rank) {
    CHECK_OK(ConnectUcc(Meeting(rank, kRanks, /*one_host=*/true)));
    CHECK(!listens());
    setenv("UCX_NET_DEVICES", "lo", 1);
    CHECK_OK(ConnectUcc(Meeting(rank, kRanks, /*one_host=*/false)));
    CHECK(listens());
  });
}

INSTANTIATE_TEST_SUITE_P(Transports, UccTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "SharedMemory" : "Tcp"; });

}  // namespace
}  // namespace mekong::parallel
