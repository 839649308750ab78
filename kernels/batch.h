// The rows of one forward pass, and the sequences that they belong to.
#pragma once

#include <cstdint>

namespace mekong::kernels {

// The two kernel families. Within one, a row's result has the same bits whatever else is in the batch and
// however its sequence is cut into passes: the order of every sum is fixed by the weight's shape and the
// token's position.
enum class Phase {
  kPrefill,  // prompt tokens; segments start at multiples of 64
  kDecode,   // generated tokens, drafts and the output head; any number of rows, cut anywhere
};

// Consecutive tokens of one sequence.
struct Segment {
  int32_t slot;
  int32_t first_row;
  int32_t rows;      // at least 1
  int32_t position;  // of the first row

  // The stored GDN matrices hold the tokens before `state_position`, and count as zero when that is 0. The
  // inputs from 3 before there up to `position` wait in the ring. The pass stores the matrices as they stand
  // before `commit_position`, so rows from there on can be undone; if the two are equal it stores nothing.
  // Prefill has state_position = position and commit_position = position + rows.
  int32_t state_position;
  int32_t commit_position;
};

// A copy of a segment's GDN state as it stands before `position`, a multiple of 64 past the segment's start.
struct Snapshot {
  int32_t segment;
  int32_t position;
  const int32_t* pages;
};

// Pointers are to device memory. A launch may depend on the counts alone, since a recorded pass is replayed
// with other contents.
struct Batch {
  Phase phase = Phase::kDecode;
  int rows = 0;
  int sequences = 0;
  int longest = 0;                          // rows of the longest segment
  const Segment* segments = nullptr;        // [sequences], in row order with no gaps
  const int32_t* segment_of_row = nullptr;  // [rows]
  int snapshot_count = 0;                   // prefill only
  const Snapshot* snapshots = nullptr;
};

}  // namespace mekong::kernels
