// The seam between the model and the hardware: memory, and one stream of work that runs in order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/ops.h"
#include "kernels/weight.h"

namespace mekong::kernels {

// Owns memory, and must not outlive the device that gave it.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

enum class Placement {
  kDevice,
  kSparse,      // on the device, and touched only here and there: a CPU commits it in small pages
  kHost,        // host memory that Copy moves at full speed and without waiting
  kCollective,  // device memory that may be given to Communicator::Register
};

// A point in the stream.
class Fence {
 public:
  virtual ~Fence() = default;
  // Whether all work before it is done; an error if the device has failed. Does not block.
  virtual absl::StatusOr<bool> Reached() = 0;
  // Both fences have been reached.
  virtual float SecondsSince(const Fence& earlier) = 0;
};

// One thread drives a device; only Pack may be called from several. Work may still be running when the call
// that queued it returns.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string Name() const = 0;
  // What can still be allocated. On a CPU, the host's available memory within the cgroup's limit.
  virtual int64_t FreeBytes() const = 0;
  // How many tokens the stored GDN matrices should lag behind before decode writes them back.
  virtual int StateLag() const = 0;
  // The cudaStream_t that collectives join, or null on a CPU.
  virtual void* NativeStream() const = 0;

  // Zeroed and aligned to 256 bytes; `bytes` may be 0. A CPU commits it as it is touched.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes, Placement placement = Placement::kDevice) = 0;
  // Between any two places that Allocate gave, in stream order.
  virtual void Copy(void* to, const void* from, int64_t bytes) = 0;

  virtual int64_t WeightBytes(const WeightShape& shape) const = 0;
  // Done with `rows` when it returns; work queued later sees them.
  virtual void Pack(const Weight& weight, const WeightRows& rows) = 0;

  // Sets aside the scratch memory that the ops in `largest_work` need, without running them or reading what
  // they point to. No later op may need more: none has more rows, sequences or columns than one given here.
  virtual absl::Status ReserveScratch(absl::FunctionRef<void()> largest_work) = 0;
  virtual void Run(const Op& op) = 0;

  // Queues `work`. A device may record it the first time and replay the record after that, so the same key
  // must mean the same ops, copies and collectives with the same arguments.
  virtual void RunRecorded(uint64_t key, absl::FunctionRef<void()> work) = 0;
  // Must come before the communicator that the records use is aborted.
  virtual void ForgetRecords() = 0;

  virtual std::unique_ptr<Fence> Mark() = 0;
};

}  // namespace mekong::kernels
