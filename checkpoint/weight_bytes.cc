#include "checkpoint/weight_bytes.h"

#include <set>

#include "absl/strings/str_replace.h"
#include "checkpoint/tensor_table.h"

namespace mekong::checkpoint {
namespace {

// Whether the tensor lies in one of `modules`. Whole parts are compared: mlp.gate is not mlp.gate_proj.
bool IsWithin(std::string_view tensor, const std::set<std::string, std::less<>>& modules) {
  for (size_t dot = tensor.find('.'); dot != tensor.npos; dot = tensor.find('.', dot + 1)) {
    if (modules.contains(tensor.substr(0, dot))) return true;
  }
  return false;
}

}  // namespace

int64_t WeightBytes(const Config& config, const wire::Shard& shard) {
  std::set<std::string, std::less<>> unquantized;
  for (const std::string& module : config.unquantized_modules) {
    // The table, given no tensors, uses the plain prefix and Qwen3.5's names.
    unquantized.insert(
        absl::StrReplaceAll(module, {{"language_model.", ""}, {"in_proj_qkvz", "in_proj_qkv"}}));
  }
  int64_t bytes = 0;
  for (const Declaration& one : DeclareParameters(config.shape, shard, {})) {
    const int64_t values = one.matrices * one.PaddedColumns() * one.rows;
    if (one.IsVector()) {
      bytes += values * sizeof(float);
    } else if (config.fp8 && values > 0 && one.MayBeFp8() && !IsWithin(one.slices[0].tensor, unquantized)) {
      bytes += values + values / kernels::kScaleBlock * sizeof(float);
    } else {
      bytes += values * 2;
    }
  }
  return bytes;
}

}  // namespace mekong::checkpoint
