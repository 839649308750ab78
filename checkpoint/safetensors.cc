#include "checkpoint/safetensors.h"

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "checkpoint/json_file.h"
#include "hwy/base.h"
#include "kernels/types.h"
#include "kernels/weight.h"

namespace mekong::checkpoint {
namespace {

using kernels::DivideUp;
using kernels::kScaleBlock;
using Type = StoredTensor::Type;

constexpr int64_t kMaxOffset = int64_t{1} << 50;

struct TypeInfo {
  std::string_view name;
  Type type;
  int bytes;
};
constexpr TypeInfo kTypes[] = {
    {"BF16", Type::kBf16, 2}, {"F16", Type::kF16, 2}, {"F32", Type::kF32, 4}, {"F8_E4M3", Type::kFp8, 1}};

int ElementBytes(Type type) { return std::ranges::find(kTypes, type, &TypeInfo::type)->bytes; }

float FromE4m3(uint8_t bits) {
  const int exponent = bits >> 3 & 15, mantissa = bits & 7;
  if (exponent == 15 && mantissa == 7) return NAN;
  const float magnitude = (exponent > 0 ? (8 + mantissa) << exponent : mantissa << 1) * 0x1p-10f;
  return bits & 0x80 ? -magnitude : magnitude;
}

template <class Element, class Convert>
absl::Status ReadAs(const StoredTensor& tensor, Span rows, Span columns, Convert convert, float* out) {
  std::vector<Element> raw(rows.count * columns.count);
  ABSL_RETURN_IF_ERROR(tensor.ReadRaw(rows, columns, raw.data()));
  std::ranges::transform(raw, out, convert);
  return absl::OkStatus();
}

absl::Status ReadUnscaled(const StoredTensor& tensor, Span rows, Span columns, float* out) {
  switch (tensor.type) {
    case Type::kBf16:
      return ReadAs<kernels::Bf16>(tensor, rows, columns, [](auto x) { return kernels::ToFloat(x); }, out);
    case Type::kF16:
      return ReadAs<hwy::float16_t>(tensor, rows, columns, [](auto x) { return hwy::F32FromF16(x); }, out);
    case Type::kFp8:
      return ReadAs<uint8_t>(tensor, rows, columns, [](auto x) { return FromE4m3(x); }, out);
    default:
      return tensor.ReadRaw(rows, columns, out);
  }
}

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
  StoredTensor tensor{.type = Type::kOther,
                      .type_name = entry.Text("dtype"),
                      .shape = entry.Integers("shape", 0, kMaxOffset)};
  const std::vector<int64_t> offsets = entry.Integers("data_offsets", 0, kMaxOffset);
  if (offsets.size() != 2 || offsets[0] > offsets[1])
    entry.Refuse("data_offsets", "must be a start and an end");
  ABSL_RETURN_IF_ERROR(entry.status());
  tensor.offset = offsets[0];
  tensor.bytes = offsets[1] - offsets[0];

  const auto* known = std::ranges::find(kTypes, tensor.type_name, &TypeInfo::name);
  if (known == std::end(kTypes)) return tensor;
  tensor.type = known->type;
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
      return absl::InvalidArgumentError(absl::StrCat("tensor ", Quoted(name), " is in both ",
                                                     first->second.file->path(), " and ", file->path()));
    }
  }
  for (const auto& [place, name] : places) {
    if (place.first != end) {
      return absl::InvalidArgumentError(absl::StrCat(file->path(), ": tensor ", Quoted(name),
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

absl::Status StoredTensor::ReadRaw(Span rows, Span part, void* out) const {
  const int64_t element = ElementBytes(type), row_bytes = columns() * element,
                part_bytes = part.count * element;
  const int64_t start = offset + rows.first * row_bytes + part.first * element;
  if (part_bytes == row_bytes) return file->Read(start, rows.count * row_bytes, out);
  for (int64_t row = 0; row < rows.count; ++row) {
    ABSL_RETURN_IF_ERROR(
        file->Read(start + row * row_bytes, part_bytes, static_cast<std::byte*>(out) + row * part_bytes));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> StoredTensor::ReadFloats(Span rows, Span part) const {
  std::vector<float> values(rows.count * part.count);
  ABSL_RETURN_IF_ERROR(ReadUnscaled(*this, rows, part, values.data()));
  if (scales == nullptr || values.empty()) return values;

  ABSL_ASSIGN_OR_RETURN(const std::vector<float> factors, ReadScales(rows, part));
  const int64_t blocks = factors.size() / rows.count;
  for (int64_t row = 0; row < rows.count; ++row) {
    for (int64_t i = 0; i < part.count; ++i) {
      values[row * part.count + i] *= factors[row * blocks + (part.first % kScaleBlock + i) / kScaleBlock];
    }
  }
  return values;
}

absl::StatusOr<std::vector<float>> StoredTensor::ReadScales(Span rows, Span part) const {
  const int64_t first_block = part.first / kScaleBlock;
  const Span blocks{first_block, DivideUp(part.first + part.count, kScaleBlock) - first_block};
  // In a stack of experts, each starts a new row of blocks.
  const int64_t height = shape[shape.size() - 2];
  const auto block_row = [&](int64_t row) {
    return row / height * DivideUp(height, kScaleBlock) + row % height / kScaleBlock;
  };
  const int64_t top = block_row(rows.first), bottom = block_row(rows.first + rows.count - 1);
  std::vector<float> stored((bottom - top + 1) * blocks.count);
  ABSL_RETURN_IF_ERROR(ReadUnscaled(*scales, {top, bottom - top + 1}, blocks, stored.data()));

  std::vector<float> factors(rows.count * blocks.count);
  for (int64_t row = 0; row < rows.count; ++row) {
    std::copy_n(&stored[(block_row(rows.first + row) - top) * blocks.count], blocks.count,
                &factors[row * blocks.count]);
  }
  return factors;
}

absl::StatusOr<std::set<std::string>> WeightFiles(const std::filesystem::path& folder, bool has_single) {
  if (IsNamed(folder / kIndexFile)) {
    ABSL_ASSIGN_OR_RETURN(std::set<std::string> listed, ReadIndex(folder / kIndexFile));
    // Beside a model.safetensors that it does not list, an index is left from an older save.
    if (!has_single || listed.contains(kWeightsFile)) return listed;
  }
  if (has_single) return std::set<std::string>{kWeightsFile};
  return absl::NotFoundError(
      absl::StrCat(folder.string(), " has neither ", kWeightsFile, " nor ", kIndexFile));
}

absl::StatusOr<StoredTensors> OpenTensors(const std::filesystem::path& folder) {
  ABSL_ASSIGN_OR_RETURN(const std::set<std::string> files,
                        WeightFiles(folder, IsNamed(folder / kWeightsFile)));
  StoredTensors tensors;
  for (const std::string& file : files) ABSL_RETURN_IF_ERROR(AddFile(folder / file, tensors));
  for (auto& [name, tensor] : tensors) {
    if (tensor.type != Type::kFp8) continue;
    if (const auto scales = tensors.find(name + "_scale_inv"); scales != tensors.end()) {
      tensor.scales = &scales->second;
    }
  }
  return tensors;
}

}  // namespace mekong::checkpoint
