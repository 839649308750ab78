#include "process/confined.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "process/exec.h"

namespace mekong::process {
namespace {

constexpr int kNoProgram = 127;
constexpr int kPollMilliseconds = 100;
constexpr size_t kLastWordsBytes = 200;

// The numbers are the same on every architecture; older C libraries lack their names.
void EnterLandlock() {
  constexpr int kCreateRuleset = 444, kRestrictSelf = 446, kVersionWithNetwork = 4;
  constexpr uint64_t kChangeFiles = 0x1ff2, kBindAndConnect = 0x3;
  const bool has_network =
      syscall(kCreateRuleset, nullptr, 0, /*ask for the version*/ 1) >= kVersionWithNetwork;
  const std::array<uint64_t, 2> denied = {kChangeFiles, has_network ? kBindAndConnect : 0};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  syscall(kRestrictSelf, syscall(kCreateRuleset, denied.data(), sizeof(denied), 0), 0);
}

[[noreturn]] void BecomeConfined(char* const* arguments, char* const* variables,
                                 const std::array<int, 3>& streams, const Bounds& bounds) {
  const auto limit = [](auto resource, rlim_t value) {
    const rlimit both = {value, value};
    setrlimit(resource, &both);
  };
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setpgid(0, 0);
  for (int stream = 0; stream < streams.size(); ++stream) dup2(streams[stream], stream);
  limit(RLIMIT_CPU, bounds.cpu_seconds);
  limit(RLIMIT_DATA, bounds.memory_bytes);
  limit(RLIMIT_FSIZE, 0);
  limit(RLIMIT_CORE, 0);
  EnterLandlock();
  CloseInheritedFiles();
  execvpe(arguments[0], arguments, variables);
  _exit(kNoProgram);
}

// Until the child has closed its output and its errors. Keeps the end of the latter.
absl::Status Follow(int output, int errors, Interrupt interrupt,
                    absl::FunctionRef<absl::Status(std::string_view)> take, std::string& last_words) {
  std::array<pollfd, 2> pipes = {{{output, POLLIN}, {errors, POLLIN}}};
  std::vector<char> block(1 << 16);
  while (pipes[0].fd >= 0 || pipes[1].fd >= 0) {
    ABSL_RETURN_IF_ERROR(interrupt());
    if (poll(pipes.data(), pipes.size(), kPollMilliseconds) <= 0) continue;
    for (pollfd& pipe : pipes) {
      if (pipe.revents == 0) continue;
      const ssize_t count = TEMP_FAILURE_RETRY(read(pipe.fd, block.data(), block.size()));
      if (count <= 0) {
        pipe.fd = -1;
      } else if (pipe.fd == output) {
        ABSL_RETURN_IF_ERROR(take({block.data(), static_cast<size_t>(count)}));
      } else {
        last_words.append(block.data(), count);
        last_words.erase(0, last_words.size() - std::min(last_words.size(), kLastWordsBytes));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunConfined(std::vector<std::string> command, std::string_view input, const Bounds& bounds,
                         Interrupt interrupt, absl::FunctionRef<absl::Status(std::string_view)> take) {
  std::vector<std::string> environment;
  for (const char* name : {"PATH", "LD_LIBRARY_PATH"}) {
    if (const char* value = std::getenv(name)) environment.push_back(absl::StrCat(name, "=", value));
  }
  const std::vector<char*> arguments = Pointers(command), variables = Pointers(environment);

  const int file = memfd_create("input", MFD_CLOEXEC);
  std::array<int, 2> output = {-1, -1}, errors = {-1, -1};
  const absl::Cleanup close_own_ends = [&] {
    for (const int own : {file, output[0], errors[0]}) close(own);
  };
  const bool prepared = pwrite(file, input.data(), input.size(), 0) == std::ssize(input) &&
                        pipe2(output.data(), O_CLOEXEC) == 0 && pipe2(errors.data(), O_CLOEXEC) == 0;
  const pid_t child = prepared ? fork() : -1;
  if (child == 0) BecomeConfined(arguments.data(), variables.data(), {file, output[1], errors[1]}, bounds);
  for (const int childs : {output[1], errors[1]}) close(childs);
  if (child < 0) return absl::ResourceExhaustedError(absl::StrCat("there is no room to start ", command[0]));

  std::string last_words;
  absl::Status followed = Follow(output[0], errors[0], interrupt, take, last_words);
  if (!followed.ok()) kill(child, SIGKILL);
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  if (!followed.ok() || status == 0) return followed;
  if (WIFSIGNALED(status))
    return absl::AbortedError(absl::StrCat(command[0], " ended by signal ", WTERMSIG(status)));
  if (WEXITSTATUS(status) == kNoProgram)
    return absl::NotFoundError(absl::StrCat(command[0], " is not on PATH"));
  const std::string_view words = absl::StripAsciiWhitespace(last_words);
  return absl::AbortedError(absl::StrCat(command[0], ": ", words.substr(words.rfind('\n') + 1)));
}

}  // namespace mekong::process
