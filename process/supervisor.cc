#include "process/supervisor.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "process/exec.h"

namespace mekong::process {
namespace {

constexpr absl::Duration kPollPeriod = absl::Milliseconds(100);
constexpr absl::Duration kLongestBackOff = absl::Seconds(10);
constexpr absl::Duration kSoundLife = absl::Seconds(30);
constexpr absl::Duration kTimeToEnd = absl::Seconds(2);
constexpr char kSupervisedVariable[] = "MEKONG_SUPERVISED";

std::vector<std::string> WithInherited(std::vector<std::string> variables) {
  variables.push_back(absl::StrCat(kSupervisedVariable, "=1"));
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view name(*entry, std::strcspn(*entry, "=") + 1);
    const auto has_name = [&](const std::string& variable) { return variable.starts_with(name); };
    if (std::ranges::none_of(variables, has_name)) variables.emplace_back(*entry);
  }
  return variables;
}

// The child is killed when the calling thread ends. Returns 0 if there is no room for a process.
pid_t Spawn(std::vector<std::string> command, std::vector<std::string> environment) {
  const std::vector<char*> arguments = Pointers(command);
  const std::vector<char*> variables = Pointers(environment);
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return 0;
  // Both call this, so that the group exists whichever runs first.
  setpgid(pid, 0);
  if (pid > 0) return pid;

  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(STDERR_FILENO, STDOUT_FILENO);  // what a library prints must not mix with a reply
  CloseInheritedFiles();
  if (getppid() == parent) execve(arguments[0], arguments.data(), variables.data());
  _exit(127);
}

}  // namespace

Supervisor::Supervisor(Options options)
    : options_(std::move(options)), children_(options_.commands.size()), thread_([this] { Supervise(); }) {}

Supervisor::~Supervisor() {
  absl::MutexLock lock(mutex_);
  ending_ = true;
}

void Supervisor::Restart(int child) {
  absl::MutexLock lock(mutex_);
  if (children_[child].pid != 0) killpg(children_[child].pid, SIGKILL);
}

void Supervisor::ResetBackOff() {
  absl::MutexLock lock(mutex_);
  for (Child& child : children_) child.early_ends = 0;
}

void Supervisor::Supervise() {
  for (bool ending = false; !ending;) {
    for (int index = 0; index < children_.size(); ++index) {
      if (const std::optional<Exit> exit = Inspect(index)) options_.on_exit(*exit);
    }
    absl::MutexLock lock(mutex_);
    ending = mutex_.AwaitWithTimeout(absl::Condition(&ending_), kPollPeriod);
  }
  EndAll();
}

std::optional<Supervisor::Exit> Supervisor::Inspect(int index) {
  absl::MutexLock lock(mutex_);
  Child& child = children_[index];
  const absl::Time now = absl::Now();
  if (child.pid == 0) {
    if (now < child.start) return std::nullopt;
    child.pid = Spawn(options_.commands[index], WithInherited(options_.environment));
    child.start = now;
    return std::nullopt;
  }

  int status = 0;
  if (waitpid(child.pid, &status, WNOHANG | WUNTRACED | WCONTINUED) <= 0) {
    if (child.stopped_for) *child.stopped_for += kPollPeriod;
    if (child.stopped_for > options_.longest_stop) killpg(child.pid, SIGKILL);
    return std::nullopt;
  }
  child.stopped_for = WIFSTOPPED(status) ? std::optional(absl::ZeroDuration()) : std::nullopt;
  if (WIFSTOPPED(status) || WIFCONTINUED(status)) return std::nullopt;

  const int earlier = now - child.start < kSoundLife ? child.early_ends : 0;
  const absl::Duration pause = std::min(kPollPeriod * ((1 << std::min(earlier, 16)) - 1), kLongestBackOff);
  child = {.start = now + pause, .early_ends = earlier + 1};
  Exit exit{.child = index, .in_a_row = child.early_ends};
  if (WIFEXITED(status)) {
    exit.code = WEXITSTATUS(status);
    exit.description = absl::StrCat("exited with status ", *exit.code);
  } else {
    exit.description =
        absl::StrCat("ended by signal ", WTERMSIG(status), " (", strsignal(WTERMSIG(status)), ")");
  }
  return exit;
}

void Supervisor::EndAll() {
  absl::MutexLock lock(mutex_);
  std::vector<pid_t> running;
  for (Child& child : children_) {
    if (child.pid == 0) continue;
    killpg(child.pid, child.stopped_for ? SIGKILL : SIGTERM);
    running.push_back(std::exchange(child.pid, 0));
  }
  const absl::Time deadline = absl::Now() + kTimeToEnd;
  for (const pid_t pid : running) {
    while (waitpid(pid, nullptr, WNOHANG) == 0) {
      if (absl::Now() > deadline) killpg(pid, SIGKILL);
      absl::SleepFor(absl::Milliseconds(2));
    }
  }
}

void EndWithParentIfSupervised() {
  if (std::getenv(kSupervisedVariable) != nullptr) prctl(PR_SET_PDEATHSIG, SIGKILL);
}

std::filesystem::path ThisProgram() { return std::filesystem::read_symlink("/proc/self/exe"); }

}  // namespace mekong::process
