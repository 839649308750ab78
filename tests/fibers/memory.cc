#include "tests/fibers/memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <iterator>

#include "absl/log/check.h"
#include "kernels/types.h"

namespace mekong::fibers {
namespace {

using kernels::RoundUp;

constexpr size_t kArenaBytes = size_t{256} << 30;
constexpr size_t kPoisonedBytes = 1 << 20;
constexpr size_t kGapBytes = 256;

size_t PageBytes() { return sysconf(_SC_PAGESIZE); }
size_t Span(size_t bytes) { return RoundUp(bytes + kGapBytes, PageBytes()); }
// What the driver sets aside: all but small allocations take whole pages of the GPU.
size_t Footprint(size_t bytes) { return RoundUp(bytes, bytes > (1 << 20) ? 2 << 20 : 512); }

}  // namespace

Memory::Memory(size_t capacity)
    : capacity_(capacity),
      arena_(static_cast<std::byte*>(
          mmap(nullptr, kArenaBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  PCHECK(arena_ != MAP_FAILED);
}

void* Memory::Allocate(size_t bytes, Kind kind) {
  CHECK_GT(bytes, 0) << "CUDA gives a null pointer for no bytes";
  if (Footprint(bytes) > (kind == Kind::kPinned ? capacity_ : FreeBytes())) return nullptr;
  const size_t span = Span(bytes);
  std::byte* start = arena_ + used_;
  if (kind == Kind::kPinned) {
    start = static_cast<std::byte*>(std::aligned_alloc(PageBytes(), span));
    std::memset(start, 0xff, std::min(span, kPoisonedBytes));
  } else {
    used_ += span;
    taken_ += Footprint(bytes);
    CHECK_LE(used_, kArenaBytes);
    PCHECK(mprotect(start, span, PROT_READ | PROT_WRITE) == 0);
    std::memset(start, 0xff, std::min(span, kPoisonedBytes));
    PCHECK(mprotect(start, span, PROT_NONE) == 0);
  }
  ASAN_POISON_MEMORY_REGION(start + bytes, span - bytes);
  allocations_[start] = {bytes, kind};
  return start;
}

void Memory::Free(void* pointer, Kind kind) {
  const auto entry = allocations_.extract(static_cast<std::byte*>(pointer));
  CHECK(entry && entry.mapped().kind == kind) << "memory is freed twice, or by the wrong call";
  if (kind == Kind::kPinned) return std::free(pointer);
  taken_ -= Footprint(entry.mapped().bytes);
  PCHECK(madvise(pointer, Span(entry.mapped().bytes), MADV_DONTNEED) == 0);
  ASAN_POISON_MEMORY_REGION(pointer, entry.mapped().bytes);
}

Memory::Kind Memory::KindOf(const void* pointer, size_t bytes) const {
  const auto* start = static_cast<const std::byte*>(pointer);
  const auto found = std::make_reverse_iterator(allocations_.upper_bound(start));
  CHECK(found != allocations_.rend() && start + bytes <= found->first + found->second.bytes)
      << bytes << " bytes are not within one allocation of device or pinned memory";
  return found->second.kind;
}

void Memory::SetReachable(bool reachable) {
  // What lies before the oldest allocation is all freed, and walking its page tables would take time.
  const auto oldest = allocations_.lower_bound(arena_);
  const size_t skipped =
      oldest != allocations_.end() ? std::min<size_t>(oldest->first - arena_, used_) : used_;
  PCHECK(mprotect(arena_ + skipped, used_ - skipped, reachable ? PROT_READ | PROT_WRITE : PROT_NONE) == 0);
}

void Memory::Fill(void* pointer, int value, size_t bytes) {
  const bool whole_pages = value == 0 && reinterpret_cast<uintptr_t>(pointer) % PageBytes() == 0;
  const size_t dropped = whole_pages ? bytes - bytes % PageBytes() : 0;
  if (dropped > 0) PCHECK(madvise(pointer, dropped, MADV_DONTNEED) == 0);
  std::memset(static_cast<std::byte*>(pointer) + dropped, value, bytes - dropped);
}

}  // namespace mekong::fibers
