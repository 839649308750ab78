// For the tests of communicators: each rank is a process, and they meet through files.
#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "gtest/gtest.h"
#include "parallel/communicator.h"

namespace mekong::parallel {

inline constexpr int kRanks = 3;

class RankProcesses {
 protected:
  RankProcesses() { std::filesystem::create_directory(folder_); }
  ~RankProcesses() { std::filesystem::remove_all(folder_); }

  // It is abandoned once `give_up_` has passed.
  Rendezvous Meeting(int rank, int ranks, bool one_host = true) {
    const auto exchange = [this, rank, ranks](const std::string& bytes) {
      const auto file = [&, round = rounds_++](int of) { return folder_ / absl::StrCat(round, ".", of); };
      std::ofstream(file(rank) += "~") << bytes;
      std::filesystem::rename(file(rank) += "~", file(rank));
      std::vector<std::string> parts;
      for (int of = 0; of < ranks; ++of) {
        while (!std::filesystem::exists(file(of))) absl::SleepFor(absl::Milliseconds(1));
        std::ifstream in(file(of));
        parts.emplace_back(std::istreambuf_iterator<char>(in), std::istreambuf_iterator<char>());
      }
      return parts;
    };
    return {rank, ranks, one_host, exchange, [this] { return absl::Now() > give_up_; }};
  }

  // Expects the first `survivors` ranks to return, and kills the rest.
  void RunRanks(int survivors, const std::function<void(int rank)>& body) {
    rounds_ += 1000;  // past the files of earlier runs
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

  std::filesystem::path folder_ =
      std::filesystem::path(testing::TempDir()) / absl::StrCat("mekong-ranks-", getpid());
  int rounds_ = 0;
  absl::Time give_up_ = absl::InfiniteFuture();
};

}  // namespace mekong::parallel
