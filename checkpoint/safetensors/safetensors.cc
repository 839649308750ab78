#include "checkpoint/safetensors/safetensors.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "checkpoint/encodings/encoding.h"
#include "checkpoint/json_file.h"
#include "checkpoint/safetensors/quantized_parts.h"
#include "process/file.h"
#include "process/quoted.h"

namespace mekong::checkpoint {
namespace {

using process::File;

constexpr int64_t kMaxOffset = int64_t{1} << 50;

struct TypeInfo {
  std::string_view name;
  int bytes;
  std::shared_ptr<const Encoding> (*encoding)() = nullptr;  // the others are only parts of quantised weights
};
constexpr TypeInfo kTypes[] = {{"BF16", 2, Bf16Encoding},
                               {"F16", 2, F16Encoding},
                               {"F32", 4, F32Encoding},
                               {"F8_E4M3", 1},
                               {"I8", 1},
                               {"I32", 4},
                               {"I64", 8}};

absl::StatusOr<std::string> ReadHeader(const File& file) {
  uint64_t length = 0;  // little-endian, as every host that we run on
  ABSL_RETURN_IF_ERROR(file.Read(0, sizeof(length), &length));
  if (length > kMaxJsonBytes) {
    const bool pointer = std::string_view(reinterpret_cast<char*>(&length), sizeof(length)) == "version ";
    return absl::InvalidArgumentError(absl::StrCat(
        file.path(), pointer ? " is a Git LFS pointer: run `git lfs pull`" : " is not a safetensors file"));
  }
  std::string header(length, '\0');
  ABSL_RETURN_IF_ERROR(file.Read(sizeof(length), length, header.data()));
  return header;
}

// The tensor's offset counts from the end of the header.
absl::StatusOr<StoredTensor> ReadEntry(const JsonObject& entry) {
  StoredTensor tensor{.type_name = entry.Text("dtype"), .shape = entry.Integers("shape", 0, kMaxOffset)};
  const std::vector<int64_t> offsets = entry.Integers("data_offsets", 0, kMaxOffset);
  if (offsets.size() != 2 || offsets[0] > offsets[1])
    entry.Refuse("data_offsets", "must be a start and an end");
  ABSL_RETURN_IF_ERROR(entry.status());
  tensor.offset = offsets[0];
  tensor.bytes = offsets[1] - offsets[0];

  const auto* known = std::ranges::find(kTypes, tensor.type_name, &TypeInfo::name);
  if (known == std::end(kTypes)) return tensor;
  if (known->encoding != nullptr) tensor.encoding = known->encoding();
  double bytes = known->bytes;  // cannot overflow, and is exact up to kMaxOffset
  for (const int64_t size : tensor.shape) bytes *= size;
  if (bytes != tensor.bytes) entry.Refuse("shape", absl::StrCat("its data has ", tensor.bytes, " bytes"));
  ABSL_RETURN_IF_ERROR(entry.status());
  return tensor;
}

absl::Status AddFile(const std::filesystem::path& path, StoredTensors& tensors) {
  ABSL_ASSIGN_OR_RETURN(File opened, File::Open(path, O_RDONLY));
  const auto file = std::make_shared<const File>(std::move(opened));
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadHeader(*file));
  ABSL_ASSIGN_OR_RETURN(const JsonObject header, JsonObject::Parse(text, "the header of " + file->path()));

  int64_t end = sizeof(uint64_t) + text.size();
  std::multimap<std::pair<int64_t, int64_t>, std::string> places;
  for (const std::string& name : header.Keys()) {
    if (name == "__metadata__") continue;
    ABSL_ASSIGN_OR_RETURN(StoredTensor tensor, ReadEntry(header.Object(name)));
    tensor.file = file;
    tensor.offset += end;
    places.insert({{tensor.offset, tensor.bytes}, name});
    if (const auto [first, added] = tensors.emplace(name, std::move(tensor)); !added) {
      return absl::InvalidArgumentError(absl::StrCat("tensor ", process::Quoted(name), " is in both ",
                                                     first->second.file->path(), " and ", file->path()));
    }
  }
  for (const auto& [place, name] : places) {
    if (place.first != end) {
      return absl::InvalidArgumentError(absl::StrCat(file->path(), ": tensor ", process::Quoted(name),
                                                     " does not start where the one before it ends"));
    }
    end += place.second;
  }
  if (file->Size() < end) {
    return absl::DataLossError(
        absl::StrCat(file->path(), " is truncated: it has ", file->Size(), " of ", end, " bytes"));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::set<std::string>> ReadIndex(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(const JsonObject index, JsonObject::Read(path));
  const JsonObject weight_map = index.Object("weight_map");
  std::set<std::string> files;
  for (const std::string& name : weight_map.Keys()) {
    const std::string file = weight_map.Text(name);
    if (!files.insert(file).second) continue;
    const auto unsafe = [](unsigned char c) { return c < ' ' || c == 0x7f || c == '/' || c == '\\'; };
    if (file.empty() || file.starts_with('.') || std::ranges::any_of(file, unsafe)) {
      weight_map.Refuse(name, "must be a plain file name");
    }
  }
  if (files.empty()) index.Refuse("weight_map", "must list tensors");
  ABSL_RETURN_IF_ERROR(index.status());
  return files;
}

}  // namespace

absl::StatusOr<std::set<std::string>> WeightFiles(const std::filesystem::path& folder, bool has_single) {
  if (process::IsNamed(folder / kIndexFile)) {
    ABSL_ASSIGN_OR_RETURN(std::set<std::string> listed, ReadIndex(folder / kIndexFile));
    // Beside a model.safetensors that it does not list, an index is left from an older save.
    if (!has_single || listed.contains(kWeightsFile)) return listed;
  }
  if (has_single) return std::set<std::string>{kWeightsFile};
  return absl::NotFoundError(
      absl::StrCat(folder.string(), " has neither ", kWeightsFile, " nor ", kIndexFile));
}

absl::StatusOr<StoredTensors> OpenSafetensors(const std::filesystem::path& folder) {
  ABSL_ASSIGN_OR_RETURN(const std::set<std::string> files,
                        WeightFiles(folder, process::IsNamed(folder / kWeightsFile)));
  StoredTensors tensors;
  for (const std::string& file : files) ABSL_RETURN_IF_ERROR(AddFile(folder / file, tensors));
  ABSL_ASSIGN_OR_RETURN(const QuantizationConfig quantization, ReadQuantizationConfig(folder));
  JoinQuantizedParts(quantization, tensors);
  return tensors;
}

}  // namespace mekong::checkpoint
