// What Linux lets this process use. `root` stands in for the file system's in tests.
#pragma once

#include <cstdint>
#include <filesystem>

namespace mekong::kernels::cpu {

// Memory that can be had without swapping, within the limit of every enclosing cgroup.
int64_t AvailableMemory(const std::filesystem::path& root = "/");

// The tightest CPU quota of an enclosing cgroup, in cores; infinity if there is none.
double CoreQuota(const std::filesystem::path& root = "/");

}  // namespace mekong::kernels::cpu
