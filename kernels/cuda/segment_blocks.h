// Deals the segments of a batch out to blocks, with a grid that depends on the batch's counts alone.
#pragma once

#include "kernels/batch.h"
#include "kernels/cuda/ptx.h"
#include "kernels/types.h"

namespace mekong::kernels::cuda {

// Each row is `per_row` items, and a block takes up to `size` consecutive items of one segment. Blocks are
// numbered in row order; at most one for each segment is left with nothing.
struct SegmentBlocks {
  Batch batch;
  int size;
  int per_row = 1;

  struct Share {
    Segment segment;
    int first;  // of the segment's items
    int count;  // not positive for a block that has none
  };

  MEKONG_HOST_DEVICE bool OneEach() const { return batch.longest * per_row <= size; }
  int count() const { return batch.sequences + (OneEach() ? 0 : batch.rows * per_row / size); }

  __device__ int FirstBlock(int segment) const {
    return segment + (OneEach() ? 0 : batch.segments[segment].first_row * per_row / size);
  }

  __device__ Share Find(int block) const {
    int low = OneEach() ? block : 0, high = OneEach() ? block : batch.sequences - 1;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (FirstBlock(middle) <= block) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    const Segment segment = batch.segments[low];
    const int first = (block - FirstBlock(low)) * size;
    return {segment, first, min(size, segment.rows * per_row - first)};
  }
};

// The first of a rank's heads that reads `shared_head`, which may be one past the last.
__device__ inline int FirstHeadOf(const HeadMap& map, int shared_head) {
  return min(max(shared_head * map.group - map.offset, 0), map.heads);
}

}  // namespace mekong::kernels::cuda
