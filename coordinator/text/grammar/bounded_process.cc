#include "coordinator/text/grammar/bounded_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

namespace mekong::coordinator::grammar {
namespace {

constexpr int kWallSecondsPerCpuSecond = 12;
enum ExitCode { kDone, kThrew, kOutOfMemory };

// The copy must not hold the server's connections open.
void CloseFilesBut(int kept) {
  std::vector<int> open;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    open.push_back(std::stoi(entry.path().filename()));
  }
  for (const int file : open) {
    if (file != kept) close(file);
  }
}

void Limit(decltype(RLIMIT_CPU) resource, rlim_t value) {
  const rlimit limit = {value, value};
  setrlimit(resource, &limit);
}

void Confine(const Bounds& bounds) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  Limit(RLIMIT_AS, pages * getpagesize() + bounds.memory_bytes);
  Limit(RLIMIT_CPU, bounds.cpu_seconds);
  Limit(RLIMIT_CORE, 0);
  alarm(bounds.cpu_seconds * kWallSecondsPerCpuSecond);
}

[[noreturn]] void RunChild(const Bounds& bounds, absl::FunctionRef<std::string()> work, int output) {
  ExitCode code = kDone;
  std::string text;
  try {
    CloseFilesBut(output);
    Confine(bounds);
    text = work();
  } catch (const std::bad_alloc&) {
    code = kOutOfMemory;
  } catch (const std::exception& error) {
    code = kThrew;
    text = error.what();
  }
  for (std::string_view rest = text; !rest.empty();) {
    const ssize_t written = write(output, rest.data(), rest.size());
    if (written < 0) _exit(kOutOfMemory);
    rest.remove_prefix(written);
  }
  _exit(code);
}

std::string ReadAll(int input) {
  std::string text;
  std::vector<char> block(1 << 16);
  for (ssize_t count = 0; (count = TEMP_FAILURE_RETRY(read(input, block.data(), block.size()))) > 0;) {
    text.append(block.data(), count);
  }
  return text;
}

}  // namespace

absl::StatusOr<std::string> RunBounded(const Bounds& bounds, absl::FunctionRef<std::string()> work) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return absl::ResourceExhaustedError("cannot open a pipe");
  const absl::Cleanup close_input = [&] { close(ends[0]); };
  const pid_t child = fork();
  if (child == 0) RunChild(bounds, work, ends[1]);
  close(ends[1]);
  if (child < 0) return absl::ResourceExhaustedError("cannot start a process");

  std::string text = ReadAll(ends[0]);
  int status = 0;
  if (TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0) return absl::ErrnoToStatus(errno, "waitpid");
  if (WIFEXITED(status) && WEXITSTATUS(status) == kDone) return text;
  if (WIFEXITED(status) && WEXITSTATUS(status) == kThrew) return absl::InvalidArgumentError(text);
  if (WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM)
    return absl::ResourceExhaustedError("the server is too busy");
  return absl::InvalidArgumentError(absl::StrCat("too complex to compile in ", bounds.cpu_seconds,
                                                 " seconds and ", bounds.memory_bytes >> 20, " MiB"));
}

}  // namespace mekong::coordinator::grammar
