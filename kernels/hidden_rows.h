// Ops that move rows of activations, 16 bytes an item.
#pragma once

#include <cstdint>

#include "kernels/batch.h"
#include "kernels/cache_layout.h"
#include "kernels/types.h"

namespace mekong::kernels {

struct alignas(16) RowPiece {
  static constexpr int kColumns = 8;
  Bf16 values[kColumns];

  MEKONG_HOST_DEVICE static void Copy(Bf16* to, const Bf16* from, int piece) {
    reinterpret_cast<RowPiece*>(to)[piece] =
        from ? reinterpret_cast<const RowPiece*>(from)[piece] : RowPiece{};
  }
};

// to[row] = from[sources[row]], or from[row] without sources, or zeros if `from` is left empty.
struct CopyRows {
  Matrix<const Bf16> from;
  const int32_t* sources;
  Matrix<Bf16> to;

  int64_t items() const { return int64_t{to.rows} * (to.columns / RowPiece::kColumns); }
  MEKONG_HOST_DEVICE void operator()(int64_t item) const {
    const int pieces = to.columns / RowPiece::kColumns, row = item / pieces;
    RowPiece::Copy(to[row], from[sources ? sources[row] : row], item % pieces);
  }
};

// For each row, the hidden row of the position before it. A segment's first comes from its state.
struct PreviousHidden {
  Batch batch;
  Cache cache;
  Matrix<const Bf16> hidden;
  Matrix<Bf16> out;

  int64_t items() const { return int64_t{batch.rows} * (out.columns / RowPiece::kColumns); }
  MEKONG_HOST_DEVICE void operator()(int64_t item) const {
    const int pieces = out.columns / RowPiece::kColumns, row = item / pieces;
    const Segment& segment = batch.segments[batch.segment_of_row[row]];
    const Bf16* saved = segment.position > 0 ? cache.HiddenRow(cache.state_pages[segment.slot]) : nullptr;
    RowPiece::Copy(out[row], row > segment.first_row ? hidden[row - 1] : saved, item % pieces);
  }
};

// Keeps each segment's last hidden row in its state, and in each snapshot the row before it.
struct SaveHidden {
  Batch batch;
  Cache cache;
  Matrix<const Bf16> hidden;
  const int32_t* last_rows;  // [sequences], or null if every row stands

  int64_t items() const {
    return int64_t{batch.sequences + batch.snapshot_count} * (hidden.columns / RowPiece::kColumns);
  }
  MEKONG_HOST_DEVICE void operator()(int64_t item) const {
    const int pieces = hidden.columns / RowPiece::kColumns, index = item / pieces;
    if (index < batch.sequences) {
      const Segment& segment = batch.segments[index];
      const int row = last_rows ? last_rows[index] : segment.first_row + segment.rows - 1;
      RowPiece::Copy(cache.HiddenRow(cache.state_pages[segment.slot]), hidden[row], item % pieces);
    } else {
      const Snapshot& snapshot = batch.snapshots[index - batch.sequences];
      const Segment& segment = batch.segments[snapshot.segment];
      const int row = segment.first_row + snapshot.position - segment.position - 1;
      RowPiece::Copy(cache.HiddenRow(snapshot.pages), hidden[row], item % pieces);
    }
  }
};

}  // namespace mekong::kernels
