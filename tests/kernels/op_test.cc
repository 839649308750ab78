#include "tests/kernels/op_test.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <thread>

#include "absl/log/check.h"

namespace mekong::kernels {
namespace {

float DecodeE4m3(uint8_t code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const float magnitude = exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10);
  return code & 0x80 ? -magnitude : magnitude;
}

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
                                 float absolute, float relative) {
  return Compare(actual, expected, [&](float got, float wanted) {
    return got == wanted || std::abs(got - wanted) <= absolute + relative * std::abs(wanted);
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
  const int64_t count = int64_t{shape.count} * shape.rows * shape.columns;
  const float deviation = 1 / std::sqrt(std::max(shape.columns, 1));
  const bool fp8 = shape.format == kFp8Format;
  TestWeight result = {.weight = {shape, Allocate(device_->WeightBytes(shape))}};

  std::vector<Bf16> rounded;
  std::vector<uint8_t> codes;
  std::vector<float> scales;
  if (fp8) {
    // Every code but NaN is as likely, which gives them a deviation near 100. As in real weights, though,
    // most columns have no denormal code.
    scales = Normal(count / kScaleBlock, deviation / 400, deviation / 100);
    for (int64_t i = 0; i < count; ++i) {
      const int least = i % 16 == 0 || i % 16 == 7 ? 0 : 8;
      codes.push_back((least + random_() % (127 - least)) | (random_() & 0x80));
      result.values.push_back(DecodeE4m3(codes[i]) * scales[i / kScaleBlock]);
    }
  } else {
    rounded = NormalBf16(count, deviation);
    result.values = ToFloats(rounded);
  }

  constexpr int kPiece = 37;
  for (int matrix = 0; matrix < shape.count; ++matrix) {
    for (int row = 0; row < shape.rows; row += kPiece) {
      const int64_t first = (int64_t{matrix} * shape.rows + row) * shape.columns;
      WeightRows piece = {.matrix = matrix, .first_row = row, .rows = std::min(kPiece, shape.rows - row)};
      piece.values = fp8 ? static_cast<void*>(codes.data() + first) : rounded.data() + first;
      piece.scales = fp8 ? reinterpret_cast<const uint32_t*>(scales.data()) + first / kScaleBlock : nullptr;
      device_->Pack(result.weight, piece);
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
