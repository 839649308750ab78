// Lays out forward passes in memory whose addresses never change, so that a device can replay them.
#pragma once

#include <cstdint>

#include "proto/model.pb.h"
#include "proto/step.pb.h"
#include "proto/step_limits.h"
#include "worker/pass.h"
#include "worker/slots.h"

namespace mekong::worker {

using Chunks = google::protobuf::RepeatedPtrField<wire::Chunk>;

// A pass lasts until the next is built.
class PassBuilder {
 public:
  // `workspace_columns` is the model's widest().
  PassBuilder(kernels::Device& device, const Group& group, Arena& arena, const SlotTables& tables,
              const wire::ModelShape& shape, const wire::Shard& shard, const wire::Limits& limits,
              int workspace_columns);

  // Before the first pass.
  void Prepare(const wire::ModelShape::Rope& rope, std::byte* pool, Staging& staging);
  std::span<int32_t> ExchangeBuffer() const { return stream_.ExchangeBuffer(); }

  // The host knows where chunks lie.
  Pass ForChunks(kernels::Phase phase, const Chunks& chunks, const Slots& slots, Staging& staging);
  // Only the device knows where decoding sequences stand. `op` lacks the addresses that this class owns.
  Pass ForDecode(kernels::BeginDecode op);
  // These queue nothing: a pass that was laid out earlier, or one whose ops are only measured.
  Pass View(const kernels::Batch& batch);
  Pass DecodeView(int sequences, int rows_each);

  // For a pass of the MTP head: a copy of the hidden row before each of its rows.
  Activations PreviousHidden(const Pass& pass, Activations hidden) const;
  // The hidden rows of the pass that ended last.
  Activations Hidden(int rows) const { return stream_.Result(rows); }

 private:
  Pass ReadRows(const kernels::Batch& batch);
  void MakeRotation(int rows) const;

  kernels::Device& device_;
  SlotTables tables_;
  int max_rows_;
  ResidualStream stream_;
  Workspace workspace_;
  kernels::Cache cache_;
  kernels::Segment* segments_;
  int32_t* segment_of_row_;
  kernels::Snapshot* snapshots_;
  int32_t* snapshot_pages_;
  int32_t* tokens_;
  kernels::RopePosition* positions_;
  float* frequencies_;
  int32_t* axes_;
  float magnitude_;
  kernels::Matrix<float> rotation_;
};

}  // namespace mekong::worker
