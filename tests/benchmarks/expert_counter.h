#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <set>
#include <variant>
#include <vector>

#include "tests/benchmarks/forwarding_device.h"

namespace mekong::benchmarks {

// How many experts the rows choose between them. `router` is as in kernels::Experts, in host memory.
inline int CountChosen(kernels::Matrix<const float> router, int per_token) {
  std::set<int> chosen;
  std::vector<int> order(router.columns - 1);
  for (int row = 0; row < router.rows; ++row) {
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater(), [&](int expert) { return router[row][expert]; });
    chosen.insert(order.begin(), order.begin() + per_token);
  }
  return chosen.size();
}

// A CPU that can tell how many experts a model's rows really choose.
class ExpertCounter final : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  // The mean share of a layer's experts that `work` reads, in its passes of so many rows.
  double ShareRead(int rows, absl::FunctionRef<void()> work) {
    rows_ = rows;
    chosen_ = offered_ = 0;
    work();
    rows_ = 0;
    return chosen_ / std::max(offered_, 1.0);
  }

  void Run(const kernels::Op& op) override {
    if (const auto* experts = std::get_if<kernels::Experts>(&op); experts && experts->in.rows == rows_) {
      chosen_ += CountChosen(experts->router, experts->per_token);
      offered_ += experts->router.columns - 1;
    }
    device_->Run(op);
  }

 private:
  int rows_ = 0;
  double chosen_ = 0, offered_ = 0;
};

}  // namespace mekong::benchmarks
