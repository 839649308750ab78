// A device that lists the ops of a step with their floors, and routes tokens to experts uniformly at random.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tests/benchmarks/forwarding_device.h"

namespace mekong::benchmarks {

// Ops of one kind and shape, such as one projection of every layer.
struct OpGroup {
  std::vector<kernels::Op> ops;
  double floor_seconds = 0;  // of them all
};

// By their description, which is the members of a JSON object.
using Trace = std::map<std::string, OpGroup>;

struct Peaks {
  double bytes;  // a second
  double flops;  // in bf16; FP8 prefill is held to twice that
};

class TracingDevice final : public ForwardingDevice {
 public:
  TracingDevice(std::unique_ptr<kernels::Device> device, Peaks peaks)
      : ForwardingDevice(std::move(device)), peaks_(peaks) {}

  // From here on, Experts ops take their logits from a table of random choices.
  void RouteAtRandom(int max_rows, int experts, int per_token);
  // Runs `work`, whose sequences each have `context` tokens already. Sampling and bookkeeping are left out.
  Trace Follow(int context, absl::FunctionRef<void()> work);

  void Run(const kernels::Op& op) override;
  void RunRecorded(uint64_t key, absl::FunctionRef<void()> work) override {
    trace_ != nullptr ? work() : device_->RunRecorded(key, work);
  }

 private:
  void Note(const kernels::Op& op, const std::string& description, double bytes, double flops);
  void Note(const kernels::AddNorm& op);
  void Note(const kernels::Attention& op);
  void Note(const kernels::Experts& op);
  void Note(const kernels::GatedDelta& op);
  template <class Out>
  void Note(const kernels::LinearOf<Out>& op);
  template <class First, class Second>
  void Note(const kernels::Fused<First, Second>& op) {
    Note(op.first), Note(op.second);
  }
  void Note(const auto& /*other*/) {}

  Peaks peaks_;
  kernels::Buffer host_logits_, logits_;
  std::vector<std::vector<int>> choices_;  // for each row of the logits
  int first_choice_ = 0;                   // of the newest Experts op
  Trace* trace_ = nullptr;
  int context_ = 0;
};

}  // namespace mekong::benchmarks
