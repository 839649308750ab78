#include "checkpoint/checkpoint.h"

#include <algorithm>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "checkpoint/config.h"
#include "checkpoint/gguf/tensors.h"
#include "checkpoint/quantize.h"
#include "checkpoint/safetensors/safetensors.h"
#include "checkpoint/tensor_check.h"
#include "checkpoint/tensor_table.h"
#include "checkpoint/vision_config.h"
#include "checkpoint/weight_bytes.h"
#include "parallel/planner.h"

namespace mekong::checkpoint {
namespace {

absl::StatusOr<std::string> FingerprintOf(const StoredTensors& stored) {
  // Each sample costs a seek, and a checkpoint may have a hundred thousand tensors.
  constexpr size_t kSamples = 1024;
  constexpr int64_t kSampleBytes = 256;
  const size_t one_in = stored.size() / kSamples + 1;

  absl::crc32c_t hash{0};
  for (const auto& [name, tensor] : stored) {
    hash = absl::ExtendCrc32c(hash, absl::StrCat(name, tensor.type_name, absl::StrJoin(tensor.shape, ",")));
    if (static_cast<uint32_t>(absl::ComputeCrc32c(name)) % one_in != 0) continue;
    std::string sample(std::min(kSampleBytes, tensor.bytes), '\0');
    ABSL_RETURN_IF_ERROR(
        tensor.file->Read(tensor.offset + (tensor.bytes - sample.size()) / 2, sample.size(), sample.data()));
    hash = absl::ExtendCrc32c(hash, sample);
  }
  return absl::StrCat(absl::Hex(static_cast<uint32_t>(hash), absl::kZeroPad8));
}

}  // namespace

absl::StatusOr<StoredTensors> OpenTensors(const Location& location) {
  return location.IsGguf() ? OpenGgufTensors(location) : OpenSafetensors(location.path);
}

absl::StatusOr<Checkpoint> Open(const Location& location, const OpenOptions& options) {
  ABSL_ASSIGN_OR_RETURN(Config config, ReadConfig(location, options.rope_scaling));
  ABSL_ASSIGN_OR_RETURN(StoredTensors stored, OpenTensors(location));
  Checkpoint checkpoint{.location = location, .shape = std::move(config.shape)};

  // Fine-tunes often lose the MTP head or the tower, or gain an output head of their own, while the config
  // stays.
  checkpoint.shape.set_mtp(options.mtp && HasMtp(stored));
  if (stored.contains("lm_head.weight")) checkpoint.shape.set_tied_embeddings(false);
  if (options.vision && VisionPrefix(stored)) {
    ABSL_RETURN_IF_ERROR(ReadVisionConfig(location, checkpoint.shape));
  }
  ABSL_RETURN_IF_ERROR(CheckTensors(checkpoint.shape, stored));
  ABSL_RETURN_IF_ERROR(CheckFoldedVectors(checkpoint.shape, stored));

  ABSL_ASSIGN_OR_RETURN(checkpoint.defaults, ReadGenerationDefaults(location, checkpoint.shape.vocab_size()));
  ABSL_ASSIGN_OR_RETURN(checkpoint.fingerprint, FingerprintOf(stored));
  ABSL_RETURN_IF_ERROR(Quantize(checkpoint.shape, options.quantize, stored));
  ABSL_ASSIGN_OR_RETURN(const wire::ShardPlan whole, parallel::Plan(checkpoint.shape, 1));
  checkpoint.weight_bytes = WeightBytes(checkpoint.shape, whole.ranks(0), stored);
  return checkpoint;
}

absl::StatusOr<std::string> Fingerprint(const Location& location) {
  ABSL_ASSIGN_OR_RETURN(const StoredTensors stored, OpenTensors(location));
  return FingerprintOf(stored);
}

}  // namespace mekong::checkpoint
