#include "worker/pass_builder.h"

#include <algorithm>
#include <span>
#include <vector>

#include "absl/log/check.h"
#include "parallel/planner.h"
#include "worker/media_layout.h"

namespace mekong::worker {
namespace {

// What a mixer's heads give, or a hidden row.
int MixedColumns(const wire::ModelShape& shape, const wire::Shard& shard) {
  return std::max({shape.hidden_size(), parallel::Size(shard.query_heads()) * shape.attention().head_size(),
                   parallel::Size(shard.value_heads()) * kernels::kGdnHeadSize});
}

}  // namespace

PassBuilder::PassBuilder(kernels::Device& device, const Group& group, Arena& arena, const SlotTables& tables,
                         const wire::ModelShape& shape, const wire::Shard& shard, const wire::Limits& limits,
                         int workspace_columns)
    : device_(device),
      tables_(tables),
      max_rows_(std::max(limits.max_prefill_rows(), limits.max_decode_rows())),
      stream_(device, group, arena, max_rows_, shape.hidden_size(), shape.norm_epsilon()),
      workspace_{.projected = arena.Rows<kernels::Bf16>(max_rows_, workspace_columns),
                 .mixed = arena.Rows<kernels::Bf16>(max_rows_, MixedColumns(shape, shard)),
                 .router = arena.Rows<float>(max_rows_, shape.experts().count() + 1)},
      cache_{.layout = parallel::CacheLayoutOf(shape, shard),
             .kv_pages = tables.kv_pages,
             .state_pages = tables.state_pages},
      segments_(arena.Array<kernels::Segment>(limits.slots())),
      segment_of_row_(arena.Array<int32_t>(max_rows_)),
      snapshots_(arena.Array<kernels::Snapshot>(wire::kMaxSnapshotsPerStep)),
      snapshot_pages_(arena.Array<int32_t>(wire::kMaxSnapshotsPerStep * tables.state_pages.columns)),
      tokens_(arena.Array<int32_t>(max_rows_)),
      positions_(arena.Array<kernels::RopePosition>(max_rows_)),
      frequencies_(arena.Array<float>(shape.rope().frequencies_size())),
      axes_(arena.Array<int32_t>(shape.rope().axes_size())),
      magnitude_(shape.rope().magnitude()),
      rotation_(arena.Rows<float>(max_rows_, 2 * shape.rope().frequencies_size())) {}

void PassBuilder::Prepare(const wire::ModelShape::Rope& rope, std::byte* pool, Staging& staging) {
  cache_.pool = pool;
  staging.Upload(frequencies_, std::span(rope.frequencies().data(), rope.frequencies_size()));
  staging.Upload(axes_, std::span(rope.axes().data(), rope.axes_size()));
}

Pass PassBuilder::ForChunks(kernels::Phase phase, const Chunks& chunks, const Slots& slots,
                            Staging& staging) {
  kernels::Batch batch{.phase = phase, .sequences = chunks.size()};
  std::vector<kernels::Segment> segments;
  std::vector<int32_t> segment_of_row, snapshot_pages;
  std::vector<kernels::Snapshot> snapshots;
  for (const wire::Chunk& chunk : chunks) {
    const int32_t index = segments.size(), rows = chunk.end() - chunk.begin();
    CHECK(phase == kernels::Phase::kDecode || chunk.begin() % kernels::kPageTokens == 0);
    CHECK_GT(rows, 0);
    segments.push_back({chunk.slot(), batch.rows, rows, chunk.begin(), chunk.begin(), chunk.end()});
    segment_of_row.insert(segment_of_row.end(), rows, index);
    batch.rows += rows;
    batch.longest = std::max(batch.longest, rows);
    for (const wire::Snapshot& snapshot : chunk.snapshots()) {
      CHECK_EQ(snapshot.pages_size(), tables_.state_pages.columns);
      snapshots.push_back({index, snapshot.position(), snapshot_pages_ + snapshot_pages.size()});
      snapshot_pages.insert(snapshot_pages.end(), snapshot.pages().begin(), snapshot.pages().end());
    }
  }
  batch.snapshot_count = snapshots.size();
  CHECK_LE(batch.rows, max_rows_);
  CHECK_LE(batch.snapshot_count, wire::kMaxSnapshotsPerStep);
  staging.Upload(segments_, segments);
  staging.Upload(segment_of_row_, segment_of_row);
  staging.Upload(snapshots_, snapshots);
  staging.Upload(snapshot_pages_, snapshot_pages);

  const Pass pass = ReadRows(batch);
  for (const kernels::Segment& segment : segments) {
    const std::vector<wire::Medium>& media = slots[segment.slot].media;
    if (media.empty() || End(media.back()) <= segment.position) continue;
    staging.Upload(positions_ + segment.first_row,
                   RopePositions(media, segment.position, segment.position + segment.rows));
  }
  MakeRotation(batch.rows);
  return pass;
}

Pass PassBuilder::ForDecode(kernels::BeginDecode op) {
  CHECK_LE(op.items(), max_rows_);
  op.state_lag = std::min(device_.StateLag(), kernels::kMaxStateLag);
  op.cursors = tables_.cursors;
  op.params = tables_.params;
  op.segments = segments_;
  op.segment_of_row = segment_of_row_;
  device_.Run(op);
  const Pass pass = ReadRows(DecodeView(op.sequences, op.rows_each).batch);
  MakeRotation(pass.batch.rows);
  return pass;
}

Pass PassBuilder::DecodeView(int sequences, int rows_each) {
  return View({.rows = sequences * rows_each, .sequences = sequences, .longest = rows_each});
}

Activations PassBuilder::PreviousHidden(const Pass& pass, Activations hidden) const {
  const Activations previous = pass.Mixed(hidden.columns);
  device_.Run(kernels::PreviousHidden{pass.batch, pass.cache, hidden, previous});
  return previous;
}

Pass PassBuilder::View(const kernels::Batch& batch) {
  Pass pass{device_, stream_, workspace_, batch, cache_, tokens_, rotation_.Rows(0, batch.rows)};
  pass.batch.segments = segments_;
  pass.batch.segment_of_row = segment_of_row_;
  pass.batch.snapshots = snapshots_;
  return pass;
}

Pass PassBuilder::ReadRows(const kernels::Batch& batch) {
  const Pass pass = View(batch);
  device_.Run(kernels::ReadRows{pass.batch, tables_.history, tables_.rope_shifts, tokens_, positions_});
  return pass;
}

void PassBuilder::MakeRotation(int rows) const {
  device_.Run(kernels::MakeRotation{positions_, frequencies_, axes_, magnitude_, rotation_.Rows(0, rows)});
}

}  // namespace mekong::worker
