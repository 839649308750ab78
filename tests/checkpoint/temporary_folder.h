#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "absl/log/check.h"
#include "gtest/gtest.h"

namespace mekong::checkpoint {

class TemporaryFolder {
 public:
  TemporaryFolder() { CHECK(mkdtemp(path_.data()) != nullptr); }
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder() { std::filesystem::remove_all(path_); }

  std::filesystem::path path() const { return path_; }
  void Write(const char* name, std::string_view bytes) const { std::ofstream(path() / name) << bytes; }

 private:
  std::string path_ = testing::TempDir() + "mekong-XXXXXX";
};

}  // namespace mekong::checkpoint
