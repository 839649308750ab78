#include "checkpoint/tensor_check.h"

#include <algorithm>
#include <unordered_set>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "checkpoint/tensor_table.h"
#include "parallel/planner.h"
#include "process/quoted.h"

namespace mekong::checkpoint {
namespace {

absl::Status CheckTensor(std::string_view name, const StoredTensor& tensor,
                         const std::vector<int64_t>& shape) {
  ABSL_RETURN_IF_ERROR(tensor.flaw);
  if (tensor.encoding == nullptr) {
    return TensorError(
        name, tensor,
        absl::StrCat("has type ", process::Quoted(tensor.type_name), ", which Mekong cannot read"));
  }
  if (tensor.shape == shape) return absl::OkStatus();
  return TensorError(name, tensor,
                     absl::StrCat("has shape [", absl::StrJoin(tensor.shape, ", "),
                                  "], but the config implies [", absl::StrJoin(shape, ", "), "]"));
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
        return absl::NotFoundError(
            absl::StrCat("the checkpoint lacks tensor ", process::Quoted(slice.tensor)));
      }
      if (!used.insert(&found->second).second) continue;
      ABSL_RETURN_IF_ERROR(CheckTensor(slice.tensor, found->second, slice.shape));
    }
  }
  const std::optional<std::string> tower = VisionPrefix(stored);
  for (const auto& [name, tensor] : stored) {
    if (!used.contains(&tensor) && !IsLeftOut(name, shape, tower)) {
      return TensorError(name, tensor, "has no place in the model that the config describes");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckFoldedVectors(const wire::ModelShape& shape, const StoredTensors& stored) {
  using enum StoredTensor::Folded;
  for (const auto& [name, tensor] : stored) {
    if (tensor.folded == kNothing || IsLeftOut(name, shape, std::nullopt)) continue;
    ABSL_ASSIGN_OR_RETURN(const std::vector<float> values, tensor.ReadFloats({0, tensor.rows()}, {0, 1}));
    if (std::ranges::all_of(values, [](float value) { return value == 0; })) {
      return TensorError(name, tensor,
                         "holds only zeros: the file is damaged, or its download is unfinished");
    }
    if (tensor.folded == kNegatedExp &&
        !std::ranges::all_of(values, [](float value) { return value <= 0; })) {
      return TensorError(name, tensor, "is damaged: its values must be negative");
    }
  }
  return absl::OkStatus();
}

}  // namespace mekong::checkpoint
