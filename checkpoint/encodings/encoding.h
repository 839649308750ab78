// How the bytes of a stored tensor become values.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>

#include "absl/status/statusor.h"
#include "checkpoint/stored_tensor.h"
#include "kernels/types.h"
#include "kernels/weight_format.h"
#include "process/file.h"

namespace mekong::checkpoint {

// Memory that only grows, and that nothing clears.
class Scratch {
 public:
  template <class T>
  kernels::Matrix<T> Matrix(int64_t rows, int64_t columns) {
    if (const size_t bytes = rows * columns * sizeof(T); bytes > bytes_) {
      data_ = std::make_unique_for_overwrite<std::byte[]>(bytes_ = bytes);
    }
    return {reinterpret_cast<T*>(data_.get()), static_cast<int>(rows), static_cast<int>(columns), columns};
  }

 private:
  std::unique_ptr<std::byte[]> data_;
  size_t bytes_ = 0;
};

// The bytes that were last read of a file, which are not read again.
class Window {
 public:
  // The `part` of each of the file's rows, which have `row_bytes`. It lasts until the next call.
  absl::StatusOr<kernels::Matrix<const uint8_t>> Read(const StoredTensor& tensor, int64_t row_bytes,
                                                      Span rows, Span part);
  // Fetches these bytes of the tensor at once, for the calls that follow.
  absl::Status Hold(const StoredTensor& tensor, Span bytes);

 private:
  bool Holds(const StoredTensor& tensor, Span bytes) const;

  std::shared_ptr<const process::File> file_;
  Span held_;
  Scratch memory_;
  uint8_t* data_ = nullptr;
};

// What one thread reads with.
struct ReadBuffers {
  Window values, scales, zeros;
  Scratch codes, words, floats, scale_values, transposed;
};

// Rows and columns of a tensor, in the file's order.
struct Region {
  const StoredTensor& tensor;
  Span rows;
  Span columns;
  ReadBuffers& buffers;
  Window& window = buffers.values;
};

// As in kernels::WeightRows.
struct CodedRows {
  kernels::WeightFormat format;
  kernels::Matrix<uint8_t> codes;
  kernels::Matrix<uint32_t> scales;
};

// Dense, with scale words of zero.
CodedRows EmptyRows(kernels::WeightFormat format, int64_t rows, int64_t columns, Scratch& codes,
                    Scratch& words);

void Decode(const CodedRows& coded, kernels::Matrix<float> out);

// Kernels take only finite scales. The error is OUT_OF_RANGE, and its message is to follow a tensor's name.
absl::Status CheckScales(const CodedRows& rows);

// Several threads may use one at once.
class Encoding {
 public:
  virtual ~Encoding() = default;

  virtual absl::Status ReadFloats(const Region& region, kernels::Matrix<float> out) const = 0;
  // Rounded to nearest.
  virtual absl::Status ReadBf16(const Region& region, kernels::Matrix<kernels::Bf16> out) const;

  // The format that holds these columns exactly; otherwise bf16, to which they would be rounded. They start
  // at a multiple of 64.
  virtual kernels::WeightFormat Format(Span /*columns*/) const { return kernels::kBf16Format; }
  // In Format(region.columns), if that is not bf16; or in the format of a block, if the columns start with
  // one. The scale words are zero to begin with.
  virtual absl::Status ReadCodes(const Region&, const CodedRows&) const {
    return absl::InternalError("this encoding has no codes");
  }
  // What --quantize starts from: itself if it is a plain float type, or else nothing.
  virtual const Encoding* Unquantized() const { return nullptr; }
  // Whether any row costs as much to fetch as all do, so that one reader should take them all.
  virtual bool transposed() const { return false; }
};

// One whose values are whatever kernels::ScaleOf makes of its codes.
class CodedEncoding : public Encoding {
 public:
  absl::Status ReadFloats(const Region& region, kernels::Matrix<float> out) const final;
};

// The words of a block, by their halves and bytes as kernels::Scaling counts them.
inline void SetHalf(uint32_t* words, int index, uint16_t bits) {
  words[index / 2] |= uint32_t{bits} << index % 2 * 16;
}
inline void SetByte(uint32_t* words, int index, uint8_t bits) {
  words[index / 4] |= uint32_t{bits} << index % 4 * 8;
}
// The bits of the nearest fp16. NaN gives an infinity.
uint16_t ToHalf(float value);
// Of kZeroPoint128 and kZeroPoint32. An fp32 scale is rounded to 16 significant bits.
inline uint32_t ZeroPointWord(float scale, int zero) {
  const auto bits = kernels::BitCast<uint32_t>(scale);
  return (std::max(bits, bits + 0x80) & ~0xffu) | zero;
}

// A value at any address. Files are little-endian, as every host that we run on.
template <class T>
T LoadUnaligned(const void* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(value));
  return value;
}

std::shared_ptr<const Encoding> Bf16Encoding();
std::shared_ptr<const Encoding> F16Encoding();
std::shared_ptr<const Encoding> F32Encoding();

}  // namespace mekong::checkpoint
