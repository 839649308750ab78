#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "kernels/device.h"

namespace mekong::benchmarks {

// Passes every call on to another device, for subclasses that watch some of them.
class ForwardingDevice : public kernels::Device {
 public:
  explicit ForwardingDevice(std::unique_ptr<kernels::Device> device) : device_(std::move(device)) {}

  std::string Name() const override { return device_->Name(); }
  int64_t FreeBytes() const override { return device_->FreeBytes(); }
  int StateLag() const override { return device_->StateLag(); }
  void* NativeStream() const override { return device_->NativeStream(); }
  absl::StatusOr<kernels::Buffer> Allocate(int64_t bytes, kernels::Placement placement) override {
    return device_->Allocate(bytes, placement);
  }
  void Copy(void* to, const void* from, int64_t bytes) override { device_->Copy(to, from, bytes); }
  int64_t WeightBytes(const kernels::WeightShape& shape) const override {
    return device_->WeightBytes(shape);
  }
  void Pack(const kernels::Weight& weight, const kernels::WeightRows& rows) override {
    device_->Pack(weight, rows);
  }
  absl::Status ReserveScratch(absl::FunctionRef<void()> work) override {
    return device_->ReserveScratch(work);
  }
  void Run(const kernels::Op& op) override { device_->Run(op); }
  void RunRecorded(uint64_t key, absl::FunctionRef<void()> work) override { device_->RunRecorded(key, work); }
  void ForgetRecords() override { device_->ForgetRecords(); }
  std::unique_ptr<kernels::Fence> Mark() override { return device_->Mark(); }

 protected:
  std::unique_ptr<kernels::Device> device_;
};

}  // namespace mekong::benchmarks
