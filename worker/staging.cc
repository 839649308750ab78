#include "worker/staging.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace mekong::worker {

std::byte* Staging::Take(int64_t bytes) {
  constexpr int64_t kSmallestBlock = 4 << 20;
  if (bytes == 0) return nullptr;
  while (block_ < blocks_.size() && used_ + bytes > blocks_[block_].bytes) ++block_, used_ = 0;
  if (block_ == blocks_.size()) {
    const int64_t size = std::max<int64_t>(kSmallestBlock, std::bit_ceil<uint64_t>(bytes));
    absl::StatusOr<kernels::Buffer> memory = device_.Allocate(size, kernels::Placement::kHost);
    status_.Update(memory.status());
    if (!memory.ok()) return nullptr;
    blocks_.push_back({*std::move(memory), size});
  }
  return blocks_[block_].memory.get() + std::exchange(used_, used_ + kernels::RoundUp(bytes, 64));
}

}  // namespace mekong::worker
