// Memory that is set aside at start and lives as long as the worker.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "kernels/device.h"

namespace mekong::worker {

// Once an allocation has failed, all addresses are null and status() says why.
class Arena {
 public:
  explicit Arena(kernels::Device& device) : device_(device) {}

  template <class T>
  T* Array(int64_t count, kernels::Placement placement = kernels::Placement::kDevice) {
    if (!status_.ok()) return nullptr;
    absl::StatusOr<kernels::Buffer> buffer = device_.Allocate(count * sizeof(T), placement);
    status_ = buffer.status();
    return buffer.ok() ? reinterpret_cast<T*>(buffers_.emplace_back(*std::move(buffer)).get()) : nullptr;
  }

  template <class T>
  kernels::Matrix<T> Rows(int rows, int columns, kernels::Placement placement = kernels::Placement::kDevice) {
    const int64_t stride = kernels::RoundUp(columns, 64);
    return {Array<T>(rows * stride, placement), rows, columns, stride};
  }

  const absl::Status& status() const { return status_; }

 private:
  kernels::Device& device_;
  std::vector<kernels::Buffer> buffers_;
  absl::Status status_;
};

}  // namespace mekong::worker
