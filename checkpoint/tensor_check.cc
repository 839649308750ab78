#include "checkpoint/tensor_check.h"

#include <unordered_set>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "checkpoint/json_file.h"
#include "checkpoint/tensor_table.h"
#include "parallel/planner.h"

namespace mekong::checkpoint {
namespace {

using Type = StoredTensor::Type;

absl::Status Bad(std::string_view name, const StoredTensor& tensor, std::string_view problem) {
  return absl::InvalidArgumentError(
      absl::StrCat(tensor.file->path(), ": tensor ", Quoted(name), " ", problem));
}

absl::Status CheckTensor(const std::string& name, const StoredTensor& tensor, std::vector<int64_t> shape) {
  if (tensor.type == Type::kOther) {
    return Bad(
        name, tensor,
        absl::StrCat("has type ", Quoted(tensor.type_name), ", but must be BF16, F16, F32 or F8_E4M3"));
  }
  if (tensor.shape != shape) {
    return Bad(name, tensor,
               absl::StrCat("has shape [", absl::StrJoin(tensor.shape, ", "), "], but config.json implies [",
                            absl::StrJoin(shape, ", "), "]"));
  }
  if (tensor.type != Type::kFp8) return absl::OkStatus();
  if (tensor.scales == nullptr || shape.size() < 2 || shape.size() > 3) {
    return Bad(name, tensor, absl::StrCat("is FP8, but has no block scales in ", name, "_scale_inv"));
  }
  for (auto size = shape.end() - 2; size != shape.end(); ++size) {
    *size = kernels::DivideUp(*size, kernels::kScaleBlock);
  }
  return CheckTensor(name + "_scale_inv", *tensor.scales, std::move(shape));
}

bool IsLeftOut(std::string_view name, const wire::ModelShape& shape,
               const std::optional<std::string>& tower) {
  return (!shape.has_vision() && tower && name.starts_with(*tower)) ||
         name.ends_with(".rotary_emb.inv_freq") || (!shape.mtp() && name.starts_with("mtp."));
}

}  // namespace

absl::Status CheckTensors(const wire::ModelShape& shape, const StoredTensors& stored) {
  ABSL_ASSIGN_OR_RETURN(const wire::ShardPlan whole, parallel::Plan(shape, 1));
  std::unordered_set<const StoredTensor*> used;
  for (const Declaration& declaration : DeclareParameters(shape, whole.ranks(0), stored)) {
    for (const Slice& slice : declaration.slices) {
      const auto found = stored.find(slice.tensor);
      if (found == stored.end()) {
        return absl::NotFoundError(absl::StrCat("the checkpoint lacks tensor ", Quoted(slice.tensor)));
      }
      if (!used.insert(&found->second).second) continue;
      ABSL_RETURN_IF_ERROR(CheckTensor(slice.tensor, found->second, slice.shape));
      used.insert(found->second.scales);
    }
  }
  const std::optional<std::string> tower = VisionPrefix(stored);
  for (const auto& [name, tensor] : stored) {
    if (!used.contains(&tensor) && !IsLeftOut(name, shape, tower)) {
      return Bad(name, tensor, "has no place in the model that config.json describes");
    }
  }
  return absl::OkStatus();
}

}  // namespace mekong::checkpoint
