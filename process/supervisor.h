// Keeps a set of child processes running.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace mekong::process {

// Children start again when they end, ever more slowly if they keep ending, and never outlive this process.
// They have process groups of their own, so that a terminal's Ctrl-C reaches only their parent. Thread-safe.
class Supervisor {
 public:
  struct Exit {
    int child = 0;
    std::optional<int> code;  // unset after a signal
    std::string description;  // "exited with status 1"
    int in_a_row = 0;         // this child's early ends, counting this one
  };

  struct Options {
    std::vector<std::vector<std::string>> commands;  // each begins with a program's path
    std::vector<std::string> environment;            // NAME=value, over this process's own
    absl::Duration longest_stop;                     // a child that stays stopped for longer is killed
    std::function<void(const Exit&)> on_exit;        // on the supervisor's thread
  };

  explicit Supervisor(Options options);
  // Asks the children to end, and kills those that do not.
  ~Supervisor();

  void Restart(int child);
  // The children have proved sound: the next to end starts again at once.
  void ResetBackOff();

 private:
  struct Child {
    pid_t pid = 0;  // 0 while it waits to start
    absl::Time start = absl::InfinitePast();
    int early_ends = 0;
    std::optional<absl::Duration> stopped_for;
  };

  void Supervise();
  std::optional<Exit> Inspect(int index);
  void EndAll();

  const Options options_;
  absl::Mutex mutex_;
  std::vector<Child> children_;
  bool ending_ = false;
  std::jthread thread_;
};

// For a supervised program. Makes it end with its parent even when a wrapper, such as a profiler, started it.
void EndWithParentIfSupervised();

std::filesystem::path ThisProgram();

}  // namespace mekong::process
