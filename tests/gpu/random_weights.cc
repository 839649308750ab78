#include "tests/gpu/random_weights.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "checkpoint/tensor_table.h"

namespace mekong::benchmarks {
namespace {

using checkpoint::Declaration;
using checkpoint::Parameter;

constexpr int kValues = 1 << 20;

class RandomLoader final : public worker::WeightLoader {
 public:
  RandomLoader(std::vector<Declaration> declarations, bool fp8, kernels::Device& device, worker::Arena& arena,
               worker::Staging& staging)
      : declarations_(std::move(declarations)), fp8_(fp8), device_(device), arena_(arena), staging_(staging) {
    std::minstd_rand random;
    std::normal_distribution<float> normal(0, 0.02f);
    for (int i = 0; i < kValues; ++i) {
      values_.push_back(kernels::ToBf16(normal(random)));
      codes_.push_back(random() % 127 | (random() & 0x80));
    }
  }

  kernels::Weight Matrix(Parameter parameter, int layer) override {
    return Stacked({parameter}, layer).front();
  }

  std::vector<kernels::Weight> Stacked(std::initializer_list<Parameter> parameters, int layer) override {
    std::vector<kernels::Weight> weights;
    for (const Parameter parameter : parameters) {
      const Declaration& declaration = Find(parameter, layer);
      const bool kept = parameter == Parameter::kGdnGates || parameter == Parameter::kRouter ||
                        parameter == Parameter::kOutputHead || parameter == Parameter::kMtpProjection;
      const auto format =
          fp8_ && !kept && declaration.MayBeFp8() ? kernels::kFp8Format : kernels::kBf16Format;
      if (weights.empty() || weights.back().shape.format != format) {
        weights.push_back({declaration.Shape(format)});
      } else {
        weights.back().shape.rows += declaration.rows;
      }
    }
    for (kernels::Weight& weight : weights) Fill(weight);
    return weights;
  }

  const float* Vector(Parameter parameter, int layer) override {
    const Declaration& declaration = Find(parameter, layer);
    const std::vector<float> values(declaration.rows * declaration.columns.count,
                                    parameter == Parameter::kGdnALog ? -3 : 0.5f);
    float* vector = arena_.Array<float>(values.size());
    if (vector != nullptr) staging_.Upload(vector, values);
    return vector;
  }

  const float* Bias(Parameter parameter, int layer) override {
    return arena_.Array<float>(Find(parameter, layer).rows);
  }

  absl::Status Load() override { return arena_.status(); }

 private:
  const Declaration& Find(Parameter parameter, int layer) const {
    return *std::ranges::find_if(declarations_, [&](const Declaration& one) {
      return one.parameter == parameter && one.layer == layer && !one.bias;
    });
  }

  // The same block of rows again and again, and the first expert copied to the others.
  void Fill(kernels::Weight& weight) {
    const kernels::WeightShape& shape = weight.shape;
    const int64_t bytes = device_.WeightBytes(shape);
    weight.data = arena_.Array<std::byte>(bytes);
    if (weight.data == nullptr || bytes == 0) return;
    const void* values =
        shape.format == kernels::kFp8Format ? static_cast<void*>(codes_.data()) : values_.data();
    for (int row = 0, most = kValues / shape.columns; row < shape.rows; row += most) {
      device_.Pack(weight, {0, row, std::min(most, shape.rows - row), values, scales_.data()});
    }
    const int64_t each = bytes / shape.count;
    for (int i = 1; i < shape.count; ++i) device_.Copy(weight.data + i * each, weight.data, each);
  }

  std::vector<Declaration> declarations_;
  bool fp8_;
  kernels::Device& device_;
  worker::Arena& arena_;
  worker::Staging& staging_;
  std::vector<kernels::Bf16> values_;
  std::vector<uint8_t> codes_;
  std::vector<uint32_t> scales_ =
      std::vector(kValues / kernels::kScaleBlock, kernels::BitCast<uint32_t>(2e-4f));
};

}  // namespace

std::unique_ptr<worker::WeightLoader> RandomWeights(const wire::ModelShape& shape, const wire::Shard& shard,
                                                    bool fp8, kernels::Device& device, worker::Arena& arena,
                                                    worker::Staging& staging) {
  return std::make_unique<RandomLoader>(checkpoint::DeclareParameters(shape, shard, {}), fp8, device, arena,
                                        staging);
}

}  // namespace mekong::benchmarks
