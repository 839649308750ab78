#include "worker/weight_loader.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <thread>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/tensor_check.h"
#include "checkpoint/tensor_table.h"
#include "parallel/planner.h"

namespace mekong::worker {
namespace {

using checkpoint::Declaration;
using checkpoint::Parameter;
using checkpoint::Slice;
using checkpoint::Span;
using checkpoint::StoredTensor;
using checkpoint::StoredTensors;

// Each reader's buffer: large enough to keep a disk busy, and small enough to stay in cache until it is
// packed.
constexpr int64_t kStagingBytes = 1 << 20;

// A matrix whose tensors are not all FP8, or which is cut inside a block of scales, is widened to bf16.
kernels::WeightShape ShapeOf(const Declaration& declaration, const StoredTensors& stored) {
  const auto is_fp8 = [&](const Slice& slice) { return stored.at(slice.tensor).scales != nullptr; };
  const bool fp8 = declaration.MayBeFp8() && !declaration.slices.empty() &&
                   std::ranges::all_of(declaration.slices, is_fp8);
  return declaration.Shape(fp8 ? kernels::kFp8Format : kernels::kBf16Format);
}

int64_t VectorBytes(const Declaration& declaration) {
  return sizeof(float) * declaration.rows * declaration.columns.count;
}

int64_t DeviceBytes(const std::vector<Declaration>& declarations, const StoredTensors& stored,
                    const kernels::Device& device) {
  int64_t bytes = 0;
  for (const Declaration& one : declarations) {
    bytes += one.IsVector() ? VectorBytes(one) : device.WeightBytes(ShapeOf(one, stored));
  }
  return bytes;
}

std::string WhatWouldFit(const wire::ModelShape& shape, const StoredTensors& stored,
                         const kernels::Device& device, int64_t budget) {
  const auto fits = [&](const wire::Shard& shard) {
    return DeviceBytes(checkpoint::DeclareParameters(shape, shard, stored), stored, device) <= budget;
  };
  for (int ranks = 2;; ++ranks) {
    const absl::StatusOr<wire::ShardPlan> plan = parallel::Plan(shape, ranks);
    if (!plan.ok()) return "no --tp would fit, so use a smaller model or more memory";
    if (std::ranges::all_of(plan->ranks(), fits)) {
      return absl::StrFormat("--tp %d would fit, given that much for each worker", ranks);
    }
  }
}

// Rows of a stored tensor that fit a staging buffer, and where they go.
struct Chunk {
  const StoredTensor* tensor;
  Span rows;
  Span columns;
  checkpoint::Padding column_padding;
  kernels::Weight weight;
  int matrix;
  int first_row;
};

absl::Status LoadChunk(const Chunk& chunk, kernels::Device& device, std::byte* staging) {
  const StoredTensor& tensor = *chunk.tensor;
  const bool fp8 = chunk.weight.shape.format == kernels::kFp8Format;
  std::vector<float> scales;
  if (fp8) {
    ABSL_ASSIGN_OR_RETURN(scales, tensor.ReadScales(chunk.rows, chunk.columns));
  }
  const bool padded = chunk.weight.shape.columns != chunk.columns.count;
  if (fp8 || (tensor.type == StoredTensor::Type::kBf16 && !padded)) {
    ABSL_RETURN_IF_ERROR(tensor.ReadRaw(chunk.rows, chunk.columns, staging));
  } else {
    ABSL_ASSIGN_OR_RETURN(const std::vector<float> values, tensor.ReadFloats(chunk.rows, chunk.columns));
    const auto [run, padded_run] =
        padded ? chunk.column_padding : checkpoint::Padding{chunk.columns.count, chunk.columns.count};
    auto* out = reinterpret_cast<kernels::Bf16*>(staging);
    for (auto from = values.begin(); from != values.end(); from += run) {
      out = std::transform(from, from + run, out, [](float value) { return kernels::ToBf16(value); });
      out = std::fill_n(out, padded_run - run, kernels::Bf16{});
    }
  }
  device.Pack(chunk.weight, {.matrix = chunk.matrix,
                             .first_row = chunk.first_row,
                             .rows = static_cast<int>(chunk.rows.count),
                             .values = staging,
                             .scales = fp8 ? reinterpret_cast<const uint32_t*>(scales.data()) : nullptr});
  return absl::OkStatus();
}

absl::Status ReadVector(const Declaration& declaration, const StoredTensors& stored, float* out) {
  const int64_t columns = declaration.columns.count;
  const float offset = declaration.kind == Declaration::Kind::kNormFromOne ? 1 : 0;
  const bool table = declaration.kind == Declaration::Kind::kTable;
  for (const Slice& slice : declaration.slices) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<float> values,
                          stored.at(slice.tensor).ReadFloats(slice.rows, declaration.columns));
    for (size_t i = 0; i < values.size(); ++i) {
      out[table ? i : i % columns * declaration.rows + i / columns] = values[i] + offset;
    }
    out += (slice.rows.count + slice.gap) * (table ? columns : 1);
  }
  return absl::OkStatus();
}

class FileLoader final : public WeightLoader {
 public:
  FileLoader(StoredTensors stored, std::vector<Declaration> declarations, kernels::Device& device)
      : stored_(std::move(stored)), declarations_(std::move(declarations)), device_(device) {}

  kernels::Weight Matrix(Parameter parameter, int layer) override {
    return Stacked({parameter}, layer).front();
  }

  std::vector<kernels::Weight> Stacked(std::initializer_list<Parameter> parameters, int layer) override {
    struct Place {
      const Declaration* declaration;
      size_t weight;
      int first_row;
    };
    std::vector<kernels::Weight> weights;
    std::vector<Place> places;
    for (const Parameter parameter : parameters) {
      const Declaration& declaration = Find(parameter, layer);
      CHECK(!declaration.IsVector());
      const kernels::WeightShape shape = ShapeOf(declaration, stored_);
      if (weights.empty() || weights.back().shape.format != shape.format) {
        weights.push_back({shape});
      } else {
        CHECK(!shape.swiglu && shape.count == 1 && shape.columns == weights.back().shape.columns);
        weights.back().shape.rows += shape.rows;
      }
      places.push_back({&declaration, weights.size() - 1, weights.back().shape.rows - shape.rows});
    }
    for (kernels::Weight& weight : weights) weight.data = Allocate(device_.WeightBytes(weight.shape));
    for (const Place& place : places) AddChunks(*place.declaration, weights[place.weight], place.first_row);
    return weights;
  }

  const float* Vector(Parameter parameter, int layer) override { return AddVector(Find(parameter, layer)); }
  const float* Bias(Parameter parameter, int layer) override {
    return AddVector(Find(parameter, layer, /*bias=*/true));
  }

  absl::Status Load() override {
    ABSL_RETURN_IF_ERROR(status_);
    ABSL_RETURN_IF_ERROR(LoadMatrices());
    ABSL_RETURN_IF_ERROR(LoadVectors());
    // Only the buffers are needed from here on; this closes the files.
    chunks_ = decltype(chunks_)();
    vectors_.clear();
    declarations_.clear();
    stored_.clear();
    return absl::OkStatus();
  }

 private:
  const Declaration& Find(Parameter parameter, int layer, bool bias = false) const {
    const auto found = std::ranges::find_if(declarations_, [&](const Declaration& one) {
      return one.parameter == parameter && one.layer == layer && one.bias == bias;
    });
    CHECK(found != declarations_.end())
        << "layer " << layer << " has no parameter " << static_cast<int>(parameter);
    return *found;
  }

  std::byte* Allocate(int64_t bytes) {
    if (!status_.ok()) return nullptr;
    absl::StatusOr<kernels::Buffer> buffer = device_.Allocate(bytes);
    status_ = buffer.status();
    return buffer.ok() ? buffers_.emplace_back(*std::move(buffer)).get() : nullptr;
  }

  const float* AddVector(const Declaration& declaration) {
    CHECK(declaration.IsVector());
    std::byte* data = Allocate(VectorBytes(declaration));
    vectors_.emplace_back(&declaration, data);
    return reinterpret_cast<const float*>(data);
  }

  void AddChunks(const Declaration& declaration, const kernels::Weight& weight, int first_row) {
    if (declaration.columns.count == 0) return;
    const int element_bytes = weight.shape.format == kernels::kFp8Format ? 1 : sizeof(kernels::Bf16);
    // A power of two, so that chunks seldom cut the tiles of a packed weight.
    const int64_t most_rows =
        std::bit_floor<uint64_t>(kStagingBytes / (weight.shape.columns * element_bytes));
    std::vector<int> next_row(declaration.matrices, first_row);
    for (const Slice& slice : declaration.slices) {
      for (int64_t done = 0; done < slice.rows.count; done += most_rows) {
        const Span rows{slice.rows.first + done, std::min(most_rows, slice.rows.count - done)};
        chunks_.push_back({&stored_.at(slice.tensor), rows, declaration.columns, declaration.column_padding,
                           weight, slice.matrix, next_row[slice.matrix]});
        next_row[slice.matrix] += rows.count;
      }
      next_row[slice.matrix] += slice.gap;
    }
  }

  absl::Status LoadMatrices() {
    // Readers mostly wait for the disk, so even a small host has several.
    const int readers = std::clamp<int>(std::thread::hardware_concurrency(), 4, 16);
    ABSL_ASSIGN_OR_RETURN(const kernels::Buffer staging,
                          device_.Allocate(readers * kStagingBytes, kernels::Placement::kHost));
    std::vector<absl::Status> results(readers);
    std::atomic<size_t> next = 0;
    const auto read = [&](int reader) {
      for (size_t index = next++; index < chunks_.size(); index = next++) {
        results[reader] = LoadChunk(chunks_[index], device_, staging.get() + reader * kStagingBytes);
        if (!results[reader].ok()) next = chunks_.size();
      }
    };
    {
      std::vector<std::jthread> threads(readers);
      for (int reader = 0; reader < readers; ++reader) threads[reader] = std::jthread(read, reader);
    }
    for (const absl::Status& result : results) ABSL_RETURN_IF_ERROR(result);
    return absl::OkStatus();
  }

  absl::Status LoadVectors() {
    int64_t total = 0;
    for (const auto& [declaration, data] : vectors_) total += VectorBytes(*declaration);
    ABSL_ASSIGN_OR_RETURN(const kernels::Buffer staging, device_.Allocate(total, kernels::Placement::kHost));

    absl::Status status;
    std::byte* next = staging.get();
    for (const auto& [declaration, data] : vectors_) {
      status.Update(ReadVector(*declaration, stored_, reinterpret_cast<float*>(next)));
      if (declaration->rows > 0) device_.Copy(data, next, VectorBytes(*declaration));
      next += VectorBytes(*declaration);
    }
    // The copies read the staging buffer until the fence.
    for (const std::unique_ptr<kernels::Fence> fence = device_.Mark();; std::this_thread::yield()) {
      ABSL_ASSIGN_OR_RETURN(const bool reached, fence->Reached());
      if (reached) return status;
    }
  }

  StoredTensors stored_;
  std::vector<Declaration> declarations_;
  kernels::Device& device_;
  absl::Status status_;  // of the allocations
  std::vector<kernels::Buffer> buffers_;
  std::vector<Chunk> chunks_;
  std::vector<std::pair<const Declaration*, std::byte*>> vectors_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<WeightLoader>> OpenWeights(const std::filesystem::path& folder,
                                                          const wire::ModelShape& shape,
                                                          const wire::Shard& shard, kernels::Device& device,
                                                          int64_t memory_budget) {
  ABSL_ASSIGN_OR_RETURN(StoredTensors stored, checkpoint::OpenTensors(folder));
  ABSL_RETURN_IF_ERROR(checkpoint::CheckTensors(shape, stored));
  std::vector<Declaration> declarations = checkpoint::DeclareParameters(shape, shard, stored);
  if (const int64_t bytes = DeviceBytes(declarations, stored, device); bytes > memory_budget) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "too little memory: this worker's weights take %.3f GiB, and %s has %.3f GiB for them; %s",
        bytes / 0x1p30, device.Name(), std::max<int64_t>(memory_budget, 0) / 0x1p30,
        WhatWouldFit(shape, stored, device, memory_budget)));
  }
  return std::make_unique<FileLoader>(std::move(stored), std::move(declarations), device);
}

}  // namespace mekong::worker
