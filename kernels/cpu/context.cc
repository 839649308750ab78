#include "kernels/cpu/context.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace mekong::kernels::cpu {
namespace {

constexpr int kAlignment = 64;
constexpr int kBlockAlignment = 4096;  // for madvise

}  // namespace

std::byte* Scratch::TakeBytes(int64_t bytes) {
  bytes = RoundUp(bytes, kAlignment);
  if (blocks_.empty() || used_ + bytes > block_bytes_) Grow(std::max(bytes, total_bytes_));
  used_ += bytes;
  return blocks_.back() + used_ - bytes;
}

void Scratch::Reset() {
  used_ = 0;
  if (blocks_.size() <= 1) return;
  const int64_t bytes = total_bytes_;
  Release();
  Grow(bytes);
}

void Scratch::Grow(int64_t bytes) {
  blocks_.push_back(static_cast<std::byte*>(operator new(bytes, std::align_val_t{kBlockAlignment})));
  madvise(blocks_.back(), bytes, MADV_HUGEPAGE);
  block_bytes_ = bytes;
  total_bytes_ += bytes;
  used_ = 0;
}

void Scratch::Release() {
  for (std::byte* block : blocks_) operator delete(block, std::align_val_t{kBlockAlignment});
  blocks_.clear();
  total_bytes_ = 0;
}

void Context::ParallelFor(int64_t count, absl::FunctionRef<void(int64_t, Scratch&)> body) {
  pool_.Run(count, [&](int64_t task, int thread) {
    of_thread_[thread].Reset();
    body(task, of_thread_[thread]);
  });
}

void Context::ForEachRow(int rows, absl::FunctionRef<void(int row)> body) {
  constexpr int kRowsPerTask = 8;
  ParallelFor(DivideUp(rows, kRowsPerTask), [&](int task, Scratch&) {
    const int first = task * kRowsPerTask, end = std::min(first + kRowsPerTask, rows);
    for (int row = first; row < end; ++row) body(row);
  });
}

}  // namespace mekong::kernels::cpu
