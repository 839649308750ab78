#include <cuda_runtime.h>
#include <nccl.h>
#include <sysexits.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "kernels/cuda/dispatch.h"
#include "kernels/cuda/launcher.h"
#include "parallel/communicator.h"

namespace mekong::parallel {
namespace {

using kernels::cuda::ToStatus;

// A stream holds about 1,000 launches, and the next one blocks: for ever, if a peer is lost. So the host
// stays at most this many fences ahead of the GPU, and waits where it can still notice a failure.
constexpr size_t kMaxFences = 5;
constexpr int kCollectivesPerFence = 16;

// Before these versions, the kernels that NCCL runs on a symmetric window do not notice an abort, and do not
// wait for the kernel before them.
constexpr int kWindowsAbortSince = 22907;
constexpr int kWindowsWaitSince = 23007;
constexpr absl::Duration kLongestAbort = absl::Seconds(5);

int NcclVersion() {
  int version = 0;
  ncclGetVersion(&version);
  return version;
}

void EndProcessUnless(const absl::Notification& aborted) {
  if (aborted.WaitForNotificationWithTimeout(kLongestAbort)) return;
  LOG(ERROR)
      << "NCCL cannot end a collective whose peer is lost, so this worker has to start again; with NCCL "
         "2.29.7 or later it would keep its weights";
  _exit(EX_TEMPFAIL);
}

// The communicator is non-blocking, so that no call can hang on a lost peer.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Rendezvous rendezvous, cudaStream_t stream)
      : rendezvous_(std::move(rendezvous)), stream_(stream) {}

  // Aborting also ends the collectives that block the stream.
  ~NcclCommunicator() override {
    if (comm_ == nullptr) return;
    absl::Notification aborted;
    std::jthread watchdog;
    if (!windows_.empty() && version_ < kWindowsAbortSince)
      watchdog = std::jthread(EndProcessUnless, std::cref(aborted));
    ncclCommAbort(comm_);
    aborted.Notify();
  }

  absl::Status Connect() {
    ABSL_RETURN_IF_ERROR(ToStatus(cudaStreamGetDevice(stream_, &device_)));
    ABSL_RETURN_IF_ERROR(ToStatus(cudaSetDevice(device_)));
    ncclUniqueId id = {};
    if (rendezvous_.rank == 0) Note(ncclGetUniqueId(&id));
    ABSL_RETURN_IF_ERROR(status_);
    ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> ids,
                          rendezvous_.exchange(std::string(id.internal, sizeof(id.internal))));
    ids.at(0).copy(id.internal, sizeof(id.internal));

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    Settle(ncclCommInitRankConfig(&comm_, rendezvous_.ranks, id, rendezvous_.rank, &config));
    return status_;
  }

  void AllGather(void* buffer, int64_t bytes) override {
    if (!Begin(bytes)) return;
    const void* own = static_cast<std::byte*>(buffer) + rendezvous_.rank * bytes;
    Settle(ncclAllGather(own, buffer, bytes, ncclUint8, comm_, stream_));
  }

  void AllToAll(const void* from, void* to, int64_t bytes) override {
    if (Begin(bytes)) Settle(ncclAlltoAll(from, to, bytes, ncclUint8, comm_, stream_));
  }

  // A symmetric window lets NCCL take its low-latency kernels. Where it has none, this does no harm.
  void Register(void* buffer, int64_t bytes) override {
    if (!status_.ok()) return;
    Settle(ncclCommWindowRegister(comm_, buffer, bytes, &windows_.emplace_back(), NCCL_WIN_COLL_SYMMETRIC));
  }

  absl::Status Check() override {
    Poll();
    return status_;
  }

 private:
  bool Begin(int64_t bytes) {
    if (!status_.ok() || bytes == 0) return false;
    status_.Update(ToStatus(cudaSetDevice(device_)));
    status_.Update(Pace());
    if (!status_.ok() || version_ >= kWindowsWaitSince) return status_.ok();
    // An ordinary launch keeps NCCL's kernel from starting before the results that it sends are complete.
    const cudaLaunchConfig_t config = {.gridDim = dim3(1), .blockDim = dim3(32), .stream = stream_};
    status_.Update(ToStatus(cudaLaunchKernelEx(&config, kernels::cuda::EmptyKernel())));
    return status_.ok();
  }

  absl::Status Pace() {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    ABSL_RETURN_IF_ERROR(ToStatus(cudaStreamIsCapturing(stream_, &capture)));
    if (capture != cudaStreamCaptureStatusNone || ++unrecorded_ % kCollectivesPerFence != 0)
      return absl::OkStatus();
    fences_.push_back(kernels::cuda::MarkStream(stream_));
    while (fences_.size() > kMaxFences) {
      ABSL_ASSIGN_OR_RETURN(const bool reached, fences_.front()->Reached());
      ABSL_RETURN_IF_ERROR(Check());
      reached ? fences_.pop_front() : std::this_thread::yield();
    }
    return absl::OkStatus();
  }

  void Note(ncclResult_t result) {
    if (result == ncclSuccess || result == ncclInProgress) return;
    const std::string detail = ncclGetLastError(comm_);
    status_.Update(absl::UnavailableError(
        absl::StrCat("NCCL failed: ", ncclGetErrorString(result), detail.empty() ? "" : ": ", detail)));
  }

  // Whether the newest call is still in progress.
  bool Poll() {
    if (!status_.ok()) return false;
    ncclResult_t state = ncclSuccess;
    Note(ncclCommGetAsyncError(comm_, &state));
    Note(state);
    if (rendezvous_.abandoned && rendezvous_.abandoned())
      status_.Update(absl::AbortedError("the group has ended"));
    return status_.ok() && state == ncclInProgress;
  }

  // A collective has its place in the stream only once its call has settled.
  void Settle(ncclResult_t result) {
    Note(result);
    while (Poll()) std::this_thread::yield();
  }

  const int version_ = NcclVersion();
  Rendezvous rendezvous_;
  cudaStream_t stream_;
  int device_ = 0;
  ncclComm_t comm_ = nullptr;
  std::deque<ncclWindow_t> windows_;  // NCCL writes them after the call has returned
  std::deque<std::unique_ptr<kernels::Fence>> fences_;
  int64_t unrecorded_ = 0;  // collectives so far outside of graphs
  absl::Status status_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> ConnectNccl(Rendezvous rendezvous, void* stream) {
  auto communicator =
      std::make_unique<NcclCommunicator>(std::move(rendezvous), static_cast<cudaStream_t>(stream));
  ABSL_RETURN_IF_ERROR(communicator->Connect());
  return communicator;
}

}  // namespace mekong::parallel
