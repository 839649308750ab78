// The input is a config.json, an index of shards, the header of a safetensors file, and a GGUF file.
#include <unistd.h>

#include <fstream>

#include "absl/strings/str_cat.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"
#include "checkpoint/safetensors/safetensors.h"
#include "checkpoint/tokenizer/tokenizer_files.h"

namespace mekong::checkpoint {
namespace {

struct ScratchFolder {
  ScratchFolder() { std::filesystem::create_directory(path); }
  ~ScratchFolder() { std::filesystem::remove_all(path); }

  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / absl::StrCat("mekong-fuzz-", getpid());
};

// Negative values follow it, which any tensor may hold.
std::filesystem::path WriteHeader(std::string_view header, const std::filesystem::path& file) {
  static const std::string kValues(4 << 20, '\xbf');
  std::ofstream(file) << header << kValues;
  return file;
}

// A model's header, and then perhaps its vision tower's.
void CheckGguf(std::string_view input, const std::filesystem::path& folder) {
  const size_t tower = input.find("GGUF", 1);
  Location location(WriteHeader(input.substr(0, tower), folder / "model.gguf"));
  if (tower != input.npos) location.mmproj = WriteHeader(input.substr(tower), folder / "mmproj.gguf");
  ReadTokenizerFiles(location.path).IgnoreError();
  if (!Open(location).ok()) return;
  const StoredTensors tensors = OpenTensors(location).value();
  for (const auto& [name, tensor] : tensors) {
    tensor.ReadFloats({tensor.rows() - 1, 1}, {0, tensor.columns()}).IgnoreError();
  }
}

void Check(std::string_view input) {
  static const ScratchFolder kFolder;
  const std::filesystem::path& folder = kFolder.path;
  if (input.starts_with("GGUF")) return CheckGguf(input, folder);
  std::ofstream(folder / "config.json") << input;
  ReadConfig(folder).IgnoreError();

  std::filesystem::rename(folder / "config.json", folder / kIndexFile);
  WeightFiles(folder, /*has_single=*/false).IgnoreError();
  std::filesystem::remove(folder / kIndexFile);

  const uint64_t size = input.size();
  std::ofstream(folder / kWeightsFile).write(reinterpret_cast<const char*>(&size), sizeof size)
      << input << std::string(64, 'x');
  const absl::StatusOr<StoredTensors> tensors = OpenSafetensors(folder);
  if (!tensors.ok()) return;
  for (const auto& [name, tensor] : *tensors) {
    if (tensor.bytes > 0 && tensor.encoding != nullptr)
      tensor.ReadFloats({0, 1}, {0, tensor.columns()}).IgnoreError();
  }
}

}  // namespace
}  // namespace mekong::checkpoint

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  mekong::checkpoint::Check({data, size});
  return 0;
}
