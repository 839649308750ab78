#include "kernels/cpu/host.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace mekong::kernels::cpu {
namespace {

using std::filesystem::path;

// The number after the word `key`, or at the start of the file.
std::optional<int64_t> ReadNumber(const path& file, std::string_view key = {}) {
  std::ifstream in(file);
  for (std::string word; word != key && in >> word;) continue;
  int64_t number = 0;
  return in >> number ? std::optional(number) : std::nullopt;
}

// This process's cgroup and its ancestors, of version 2 and of version 1's `controller`. In a container, only
// the topmost of them may exist.
std::vector<path> Cgroups(const path& root, std::string_view controller) {
  std::vector<path> folders;
  std::ifstream in(root / "proc/self/cgroup");
  for (std::string line; std::getline(in, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    path folder = root / "sys/fs/cgroup";
    if (!fields[1].empty()) {
      if (!absl::StrContains(absl::StrCat(",", fields[1], ","), absl::StrCat(",", controller, ","))) continue;
      folder /= controller;
    }
    folders.push_back(folder);
    for (const path& part : path(fields[2]).relative_path()) folders.push_back(folder /= part);
  }
  return folders;
}

struct MemoryFiles {
  const char* limit;
  const char* usage;
  const char* stat_prefix;
};

constexpr MemoryFiles kMemoryFiles[] = {{"memory.max", "memory.current", ""},
                                        {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}};

}  // namespace

int64_t AvailableMemory(const path& root) {
  int64_t available = ReadNumber(root / "proc/meminfo", "MemAvailable:").value_or(0) * 1024;
  for (const path& folder : Cgroups(root, "memory")) {
    for (const MemoryFiles& files : kMemoryFiles) {
      const std::optional<int64_t> limit = ReadNumber(folder / files.limit);
      if (!limit) continue;
      // Cached files, such as the checkpoint, count as used but give way.
      int64_t used = ReadNumber(folder / files.usage).value_or(0);
      for (const char* cached : {"active_file", "inactive_file"}) {
        used -= ReadNumber(folder / "memory.stat", absl::StrCat(files.stat_prefix, cached)).value_or(0);
      }
      available = std::min(available, *limit - std::clamp<int64_t>(used, 0, *limit));
    }
  }
  return available;
}

double CoreQuota(const path& root) {
  double cores = std::numeric_limits<double>::infinity();
  for (const path& folder : Cgroups(root, "cpu")) {
    double quota = 0, period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      quota = ReadNumber(folder / "cpu.cfs_quota_us").value_or(0);
      period = ReadNumber(folder / "cpu.cfs_period_us").value_or(0);
    }
    if (quota > 0 && period > 0) cores = std::min(cores, quota / period);
  }
  return cores;
}

}  // namespace mekong::kernels::cpu
