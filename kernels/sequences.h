// The bookkeeping that keeps decoding on the device: each step finds its tokens and positions where the
// previous one left them, so the host can queue it without knowing them.
#pragma once

#include <cstdint>

#include "kernels/batch.h"
#include "kernels/cache_layout.h"
#include "kernels/choose_token.h"
#include "kernels/rotation.h"
#include "kernels/sampling.h"

namespace mekong::kernels {

// Where a decoding sequence stands.
struct Cursor {
  int32_t position;  // of its newest token, which has not run yet
  int32_t state_position;
};

// The ring must hold the convolution's window, the lag and the rows of a pass.
inline constexpr int kMaxStateLag = kRingTokens - (kConvTaps - 1) - (1 + kMaxDrafts);

// Lays out a pass of `rows_each` rows for each of `slots`, starting `ahead` positions past their cursors.
struct BeginDecode {
  const int32_t* slots;
  int sequences;
  int rows_each;
  int ahead;
  bool drafting;  // its draws are guesses, with no logprobs or masks
  int state_lag;
  const Cursor* cursors;         // [slot]
  const SamplingParams* params;  // [slot]
  Segment* segments;
  int32_t* segment_of_row;
  Draw* draws;

  int64_t items() const { return int64_t{sequences} * rows_each; }
  MEKONG_HOST_DEVICE void operator()(int64_t item) const {
    const int row = item, sequence = row / rows_each, index = row % rows_each, slot = slots[sequence];
    const int position = cursors[slot].position + ahead, stored = cursors[slot].state_position;
    if (index == 0) {
      // Only the first row is sure to stand.
      const int commit = position + rows_each - stored > state_lag ? position + 1 : stored;
      segments[sequence] = {slot, row, rows_each, position, stored, commit};
    }
    segment_of_row[row] = sequence;
    draws[row] = {.slot = slot,
                  .position = position + index + 1,
                  .uncounted = ahead + index,
                  .given = -1,
                  .alternatives = drafting ? -1 : params[slot].alternatives,
                  .mask_row = !drafting && params[slot].masked ? row : -1};
  }
};

// Looks up each row's token, and its position as text that follows all of its sequence's media.
struct ReadRows {
  Batch batch;
  Matrix<const int32_t> history;  // [slot, position]
  const int32_t* rope_shifts;     // [slot]
  int32_t* tokens;
  RopePosition* positions;

  int64_t items() const { return batch.rows; }
  MEKONG_HOST_DEVICE void operator()(int64_t row) const {
    const Segment& segment = batch.segments[batch.segment_of_row[row]];
    const int32_t position = segment.position + row - segment.first_row;
    tokens[row] = history[segment.slot][position];
    const int32_t shifted = position + rope_shifts[segment.slot];
    positions[row] = {shifted, shifted, shifted};
  }
};

// Appends to each sequence what its rows drew, for as long as the drafts that they ran on were right.
struct AcceptTokens {
  const Segment* segments;
  int sequences;
  const Choice* choices;  // [rows]
  const SamplingParams* params;
  int first_token;  // of `counts`
  Matrix<uint16_t> counts;
  Matrix<int32_t> history;
  Cursor* cursors;
  int32_t* last_rows;  // [sequences]: the last row that stands

  int64_t items() const { return sequences; }
  MEKONG_HOST_DEVICE void operator()(int64_t sequence) const {
    const Segment segment = segments[sequence];
    int32_t* next = history[segment.slot] + segment.position + 1;
    for (int i = 0;; ++i) {
      const Choice& choice = choices[segment.first_row + i];
      const int column = choice.token - first_token;
      if (params[segment.slot].Penalized() && column >= 0 && column < counts.columns) {
        counts[segment.slot][column] = CountOneMore(counts[segment.slot][column]);
      }
      if (i + 1 < segment.rows && choice.outcome == Choice::kDrawn && choice.token == next[i]) continue;
      next[i] = choice.token;
      cursors[segment.slot] = {segment.position + i + 1, segment.commit_position};
      last_rows[sequence] = segment.first_row + i;
      return;
    }
  }
};

}  // namespace mekong::kernels
