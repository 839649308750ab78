// The host's side of one step's copies to and from the device.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/device.h"

namespace mekong::worker {

// No copy waits for the device. The memory grows to what the largest step needed.
class Staging {
 public:
  explicit Staging(kernels::Device& device) : device_(device) {}

  // Done with `values` when it returns.
  template <class T, class Values>
  void Upload(T* to, const Values& values) {
    const std::span<const T> from(values);
    if (std::byte* staged = Take(from.size_bytes())) {
      std::memcpy(staged, from.data(), from.size_bytes());
      device_.Copy(to, staged, from.size_bytes());
    }
  }

  // Readable from when the stream gets there until Reset.
  template <class T>
  const T* Download(const T* from, int64_t count) {
    std::byte* staged = Take(count * sizeof(T));
    if (staged != nullptr) device_.Copy(staged, from, count * sizeof(T));
    return reinterpret_cast<const T*>(staged);
  }

  // The device has finished all copies so far.
  void Reset() { block_ = used_ = 0; }
  // Once this is an error, copies have been skipped.
  const absl::Status& status() const { return status_; }

 private:
  struct Block {
    kernels::Buffer memory;
    int64_t bytes;
  };

  std::byte* Take(int64_t bytes);

  kernels::Device& device_;
  std::vector<Block> blocks_;
  int64_t block_ = 0;
  int64_t used_ = 0;  // of blocks_[block_]
  absl::Status status_;
};

}  // namespace mekong::worker
