// For the steps between fork and exec.
#pragma once

#include <unistd.h>

#include <string>
#include <vector>

namespace mekong::process {

// As exec takes arguments and variables. Call it before the fork, since it allocates.
inline std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& string : strings) pointers.push_back(string.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Or the child would hold clients' connections open.
inline void CloseInheritedFiles() {
  constexpr int kCloseRange = 436;  // the system call's number everywhere; older C libraries lack its name
  syscall(kCloseRange, STDERR_FILENO + 1, ~0U, 0U);
}

}  // namespace mekong::process
