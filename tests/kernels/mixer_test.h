// What the tests of Attention and GatedDelta share: a cache, and passes cut from whole sequences.
#pragma once

#include <ostream>
#include <vector>

#include "kernels/batch.h"
#include "kernels/cache_layout.h"
#include "tests/kernels/op_test.h"

namespace mekong::kernels {

// One row for each token of a sequence.
using Rows = std::vector<std::vector<float>>;

Rows Slice(const Rows& rows, int first, int count);
void Append(Rows& rows, const Rows& more);
std::vector<float> Flatten(const Rows& rows);

// The largest error of one head of one row: its root mean square, over that of the head's expected values
// or of all expected values, whichever is larger. Infinite if anything is not finite.
double WorstHeadError(const Rows& actual, const Rows& expected, int head_size);

// One segment of a pass. Unless told otherwise, the stored state is up to date before and after it.
struct Piece {
  int slot;
  const Rows* sequence;
  int position;
  int rows;
  int state_position = position;
  int commit_position = position + rows;
};

void PrintTo(Phase phase, std::ostream* out);
void PrintTo(const HeadMap& heads, std::ostream* out);

class MixerTest : public OpTest {
 protected:
  // Values that bf16 holds exactly.
  Rows RandomRows(int rows, int columns);
  // Its pages are scattered and full of NaN.
  Cache MakeCache(const CacheLayout& layout, int slots, int tokens);
  Batch MakeBatch(Phase phase, const std::vector<Piece>& pieces);
  Matrix<Bf16> Inputs(const std::vector<Piece>& pieces);
  // The rows of each piece.
  std::vector<Rows> Outputs(Matrix<Bf16> out, const std::vector<Piece>& pieces);

  // From here on, a pass of a few rows is queued right behind a projection that makes its inputs, as in a
  // model, where a GPU may start the two together.
  void ProjectInputs(int columns);
  // `in` is the op's, from Inputs.
  void RunMixer(const Op& op, Matrix<const Bf16> in);

 private:
  Weight identity_;
};

}  // namespace mekong::kernels
