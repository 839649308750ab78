// The harness of the op suite, which is compiled once and linked into one program for each backend.
#pragma once

#include <cstdint>
#include <memory>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/device.h"

namespace mekong::kernels {

// Each backend's program defines this. Null skips the test, as where there is no GPU.
std::unique_ptr<Device> MakeTestDevice();

// A weight on the device, and the exact values that it stands for.
struct TestWeight {
  Weight weight;
  std::vector<float> values;  // [count, rows, columns]

  const float* Row(int matrix, int row) const {
    return values.data() + (int64_t{matrix} * weight.shape.rows + row) * weight.shape.columns;
  }
};

std::vector<float> ToFloats(const std::vector<Bf16>& values);
inline std::vector<float> ToFloats(std::vector<float> values) { return values; }
std::vector<Bf16> ToBf16s(const std::vector<float>& values);

inline bool IsCuda(const Device& device) { return device.Name().find("(sm_") != std::string::npos; }

// Each |actual - expected| is at most absolute + relative * |expected|, plus six deviations of noise
// where each value's `variances` are given. NaN fails.
testing::AssertionResult AllNear(const std::vector<float>& actual, const std::vector<float>& expected,
                                 float absolute, float relative, const std::vector<float>& variances = {});
testing::AssertionResult SameBits(const std::vector<float>& actual, const std::vector<float>& expected);
inline testing::AssertionResult SameBits(const std::vector<Bf16>& actual, const std::vector<Bf16>& expected) {
  return SameBits(ToFloats(actual), ToFloats(expected));
}

// Device memory that these helpers give lasts until the test ends.
class OpTest : public testing::Test {
 protected:
  static constexpr uint8_t kPoison = 0xff;  // in every byte, it is NaN, or -1

  void SetUp() override;
  Device& device() { return *device_; }

  // Reserves the op's scratch, runs it and waits for it.
  void RunOp(const Op& op);

  // Seeded alike in each test.
  std::mt19937& random() { return random_; }
  std::vector<float> Normal(int64_t count, float deviation = 1, float mean = 0);
  std::vector<Bf16> NormalBf16(int64_t count, float deviation = 1) {
    return ToBf16s(Normal(count, deviation));
  }
  // With a deviation near columns^-0.5, packed in uneven pieces.
  TestWeight RandomWeight(const WeightShape& shape);

  template <class T>
  void Write(T* to, const std::vector<T>& values) {
    WriteBytes(to, values.data(), values.size() * sizeof(T));
  }
  template <class T>
  T* Poisoned(int64_t count) {
    return static_cast<T*>(PoisonedBytes(count * sizeof(T)));
  }
  // Matrices have poison between their rows, which start on 16-byte boundaries.
  template <class T>
  Matrix<T> Poisoned(int rows, int columns) {
    const int64_t stride = RoundUp(columns, 16) + 16;
    return {Poisoned<T>(rows * stride), rows, columns, stride};
  }
  template <class T>
  T* Upload(const std::vector<T>& values) {
    T* data = Poisoned<T>(values.size());
    Write(data, values);
    return data;
  }
  template <class T>
  Matrix<T> Upload(const std::vector<T>& values, int rows, int columns) {
    const Matrix<T> matrix = Poisoned<T>(rows, columns);
    WriteRows(matrix.data, values.data(), rows, columns * sizeof(T), matrix.stride * sizeof(T));
    return matrix;
  }
  template <class T>
  std::vector<std::remove_const_t<T>> Download(T* data, int64_t count) {
    return Download(Matrix<T>{data, 1, static_cast<int>(count), count});
  }
  // Dense, row by row.
  template <class T>
  std::vector<std::remove_const_t<T>> Download(Matrix<T> matrix) {
    std::vector<std::remove_const_t<T>> values(int64_t{matrix.rows} * matrix.columns);
    ReadRows(values.data(), matrix.data, matrix.rows, matrix.columns * sizeof(T), matrix.stride * sizeof(T));
    return values;
  }
  // Whether nothing was written between the rows of a matrix that these helpers gave.
  template <class T>
  bool GapsArePoison(Matrix<T> matrix) {
    const auto* gap = reinterpret_cast<const uint8_t*>(matrix.data + matrix.columns);
    const int size = sizeof(T);
    return IsPoison(
        {gap, matrix.rows, static_cast<int>(matrix.stride - matrix.columns) * size, matrix.stride * size});
  }

 private:
  std::byte* Allocate(int64_t bytes);
  void Wait();
  void* PoisonedBytes(int64_t bytes);
  bool IsPoison(Matrix<const uint8_t> bytes);
  void WriteBytes(void* to, const void* from, int64_t bytes);
  void WriteRows(void* to, const void* from, int rows, int64_t row_bytes, int64_t stride_bytes);
  void ReadRows(void* to, const void* from, int rows, int64_t row_bytes, int64_t stride_bytes);

  std::unique_ptr<Device> device_;
  std::vector<Buffer> buffers_;
  std::mt19937 random_;
};

}  // namespace mekong::kernels
