#include "tests/gpu/random_weights.h"

#include <algorithm>
#include <map>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "checkpoint/tensor_table.h"
#include "tests/kernels/random_rows.h"

namespace mekong::benchmarks {
namespace {

using checkpoint::Declaration;
using checkpoint::Parameter;
using kernels::WeightFormat;

constexpr int kValues = 1 << 18;

class RandomLoader final : public worker::WeightLoader {
 public:
  RandomLoader(std::vector<Declaration> declarations, WeightFormat format, kernels::Device& device,
               worker::Arena& arena, worker::Staging& staging)
      : declarations_(std::move(declarations)),
        format_(format),
        device_(device),
        arena_(arena),
        staging_(staging) {}

  kernels::Weight Matrix(Parameter parameter, int layer) override {
    return Stacked({parameter}, layer).front();
  }

  std::vector<kernels::Weight> Stacked(std::initializer_list<Parameter> parameters, int layer) override {
    std::vector<kernels::Weight> weights;
    for (const Parameter parameter : parameters) {
      const Declaration& declaration = Find(parameter, layer);
      const WeightFormat format = FormatOf(declaration);
      if (weights.empty() || weights.back().shape.format != format) {
        weights.push_back({{declaration.rows, static_cast<int>(declaration.PaddedColumns()),
                            declaration.matrices, declaration.kind == Declaration::Kind::kSwiglu, format}});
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

  WeightFormat FormatOf(const Declaration& declaration) const {
    const Parameter parameter = declaration.parameter;
    if (parameter == Parameter::kOutputHead || parameter == Parameter::kEmbedding) {
      return format_.integer() ? WeightFormat{kernels::Codes::kInt6, kernels::Scaling::kNested16}
                               : kernels::kBf16Format;
    }
    const bool kept = declaration.kind == Declaration::Kind::kPlainMatrix ||
                      parameter == Parameter::kGdnGates || parameter == Parameter::kRouter ||
                      parameter == Parameter::kMtpProjection;
    const bool whole_blocks = declaration.columns.count % kernels::kScaleBlock == 0;
    return !kept && (whole_blocks || format_.integer()) ? format_ : kernels::kBf16Format;
  }

  // The same block of rows again and again, and the first expert copied to the others.
  void Fill(kernels::Weight& weight) {
    const kernels::WeightShape& shape = weight.shape;
    const int64_t bytes = device_.WeightBytes(shape);
    weight.data = arena_.Array<std::byte>(bytes);
    if (weight.data == nullptr || bytes == 0) return;
    const int most = std::min(shape.rows, kValues / shape.columns);
    const kernels::RandomRows& rows = rows_
                                          .try_emplace({FormatName(shape.format), most, shape.columns},
                                                       shape.format, most, shape.columns, random_)
                                          .first->second;
    for (int row = 0; row < shape.rows; row += most) {
      device_.Pack(weight, rows.For({0, row, std::min(most, shape.rows - row)}));
    }
    const int64_t each = bytes / shape.count;
    for (int i = 1; i < shape.count; ++i) device_.Copy(weight.data + i * each, weight.data, each);
  }

  std::vector<Declaration> declarations_;
  WeightFormat format_;
  kernels::Device& device_;
  worker::Arena& arena_;
  worker::Staging& staging_;
  std::mt19937 random_;
  std::map<std::tuple<std::string, int, int>, kernels::RandomRows> rows_;
};

}  // namespace

std::unique_ptr<worker::WeightLoader> RandomWeights(const wire::ModelShape& shape, const wire::Shard& shard,
                                                    WeightFormat format, kernels::Device& device,
                                                    worker::Arena& arena, worker::Staging& staging) {
  return std::make_unique<RandomLoader>(checkpoint::DeclareParameters(shape, shard, {}), format, device,
                                        arena, staging);
}

}  // namespace mekong::benchmarks
