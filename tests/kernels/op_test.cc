#include "tests/kernels/op_test.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <thread>

#include "absl/log/check.h"
#include "tests/kernels/random_rows.h"

namespace mekong::kernels {
namespace {

template <class Agree>
testing::AssertionResult Compare(const std::vector<float>& actual, const std::vector<float>& expected,
                                 Agree agree) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  const auto [got, wanted] = std::ranges::mismatch(actual, expected, agree);
  if (got == actual.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "value " << got - actual.begin() << " of " << actual.size() << " is "
                                     << *got << ", not " << *wanted;
}

}  // namespace

std::vector<float> ToFloats(const std::vector<Bf16>& values) {
  std::vector<float> floats(values.size());
  std::ranges::transform(values, floats.begin(), ToFloat);
  return floats;
}

std::vector<Bf16> ToBf16s(const std::vector<float>& values) {
  std::vector<Bf16> rounded(values.size());
  std::ranges::transform(values, rounded.begin(), ToBf16);
  return rounded;
}

testing::AssertionResult AllNear(const std::vector<float>& actual, const std::vector<float>& expected,
                                 float absolute, float relative, const std::vector<float>& variances) {
  return Compare(actual, expected, [&](float got, const float& wanted) {
    const float noise = variances.empty() ? 0 : 6 * std::sqrt(variances[&wanted - expected.data()]);
    return got == wanted || std::abs(got - wanted) <= absolute + relative * std::abs(wanted) + noise;
  });
}

testing::AssertionResult SameBits(const std::vector<float>& actual, const std::vector<float>& expected) {
  return Compare(actual, expected,
                 [](float got, float wanted) { return BitCast<uint32_t>(got) == BitCast<uint32_t>(wanted); });
}

void OpTest::SetUp() {
  device_ = MakeTestDevice();
  if (device_ == nullptr) GTEST_SKIP() << "This host lacks the device.";
}

void OpTest::RunOp(const Op& op) {
  CHECK_OK(device_->ReserveScratch([&] { device_->Run(op); }));
  device_->Run(op);
  Wait();
}

void OpTest::Wait() {
  const std::unique_ptr<Fence> fence = device_->Mark();
  while (!fence->Reached().value()) std::this_thread::yield();
}

std::vector<float> OpTest::Normal(int64_t count, float deviation, float mean) {
  std::normal_distribution<float> normal(mean, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random_);
  return values;
}

TestWeight OpTest::RandomWeight(const WeightShape& shape) {
  const RandomRows rows(shape.format, shape.count * shape.rows, shape.columns, random_);
  TestWeight result = {{shape, Allocate(device_->WeightBytes(shape))}, rows.Values()};
  // A GPU rounds each weight, and the errors of equal codes are not independent.
  if (shape.format.integer() && IsCuda(*device_)) result.values = ToFloats(ToBf16s(result.values));
  constexpr int kPiece = 37;
  for (int matrix = 0; matrix < shape.count; ++matrix) {
    for (int row = 0; row < shape.rows; row += kPiece) {
      const WeightRows piece = {matrix, row, std::min(kPiece, shape.rows - row)};
      device_->Pack(result.weight, rows.For(piece, matrix * shape.rows + row));
    }
  }
  return result;
}

std::byte* OpTest::Allocate(int64_t bytes) {
  return buffers_.emplace_back(device_->Allocate(bytes).value()).get();
}

void* OpTest::PoisonedBytes(int64_t bytes) {
  std::byte* data = Allocate(bytes);
  WriteBytes(data, std::vector<uint8_t>(bytes, kPoison).data(), bytes);
  return data;
}

bool OpTest::IsPoison(Matrix<const uint8_t> bytes) {
  return std::ranges::all_of(Download(bytes), [](uint8_t byte) { return byte == kPoison; });
}

void OpTest::WriteBytes(void* to, const void* from, int64_t bytes) { WriteRows(to, from, 1, bytes, bytes); }

void OpTest::WriteRows(void* to, const void* from, int rows, int64_t row_bytes, int64_t stride_bytes) {
  if (rows * row_bytes == 0) return;
  const Buffer host = device_->Allocate(rows * row_bytes, Placement::kHost).value();
  std::memcpy(host.get(), from, rows * row_bytes);
  for (int row = 0; row < rows; ++row) {
    device_->Copy(static_cast<std::byte*>(to) + row * stride_bytes, host.get() + row * row_bytes, row_bytes);
  }
  Wait();
}

void OpTest::ReadRows(void* to, const void* from, int rows, int64_t row_bytes, int64_t stride_bytes) {
  if (rows * row_bytes == 0) return;
  const Buffer host = device_->Allocate(rows * row_bytes, Placement::kHost).value();
  for (int row = 0; row < rows; ++row) {
    device_->Copy(host.get() + row * row_bytes, static_cast<const std::byte*>(from) + row * stride_bytes,
                  row_bytes);
  }
  Wait();
  std::memcpy(to, host.get(), rows * row_bytes);
}

}  // namespace mekong::kernels
