// The stand-in GPU's memory. Outside of the stream's own work it is unmapped, so that host code which follows
// a device pointer crashes as it would beside a real GPU.
#pragma once

#include <cstddef>
#include <map>

namespace mekong::fibers {

class Memory {
 public:
  enum class Kind { kDevice, kCollective, kPinned };

  explicit Memory(size_t capacity);

  // Null if it does not fit. The contents are NaN, as far as that is cheap.
  void* Allocate(size_t bytes, Kind kind);
  void Free(void* pointer, Kind kind);
  size_t capacity() const { return capacity_; }
  size_t FreeBytes() const { return capacity_ - taken_; }
  // Ends the process unless the range lies within one allocation.
  Kind KindOf(const void* pointer, size_t bytes) const;

  void SetReachable(bool reachable);
  // As memset, but zeroed pages take no room.
  static void Fill(void* pointer, int value, size_t bytes);

 private:
  struct Allocation {
    size_t bytes;
    Kind kind;
  };

  size_t capacity_;
  std::byte* arena_;  // no address is used twice
  size_t used_ = 0, taken_ = 0;
  std::map<const std::byte*, Allocation> allocations_;
};

}  // namespace mekong::fibers
