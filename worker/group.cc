#include "worker/group.h"

#include <thread>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace mekong::worker {

absl::StatusOr<bool> Group::Reached(kernels::Fence& fence) const {
  ABSL_ASSIGN_OR_RETURN(const bool reached, fence.Reached());
  ABSL_RETURN_IF_ERROR(communicator ? communicator->Check() : absl::OkStatus());
  return reached;
}

absl::Status Group::Await(kernels::Fence& fence) const {
  while (true) {
    ABSL_ASSIGN_OR_RETURN(const bool reached, Reached(fence));
    if (reached) return absl::OkStatus();
    std::this_thread::yield();
  }
}

absl::Status Group::Prove(kernels::Device& device, Staging& staging, std::span<int32_t> buffer) const {
  const int count = buffer.size() / 2 / ranks;
  const auto value = [&](int from, int to, int index) { return (from * ranks + to) * count + index + 1; };
  std::vector<int32_t> outgoing;
  for (int to = 0; to < ranks; ++to) {
    for (int i = 0; i < count; ++i) outgoing.push_back(value(rank, to, i));
  }
  int32_t *sent = buffer.data(), *received = sent + ranks * count;
  staging.Upload(sent, outgoing);
  AllToAll(sent, received, count);
  AllGather(sent, count);
  const int32_t* seen = staging.Download(sent, 2 * ranks * count);
  ABSL_RETURN_IF_ERROR(staging.status());
  ABSL_RETURN_IF_ERROR(Await(*device.Mark()));

  for (int from = 0; from < ranks; ++from) {
    for (int i = 0; i < count; ++i) {
      if (seen[from * count + i] != value(from, from, i) ||
          seen[(ranks + from) * count + i] != value(from, rank, i)) {
        return absl::DataLossError(absl::StrCat("a collective from rank ", from, " to rank ", rank,
                                                " delivered wrong values; check the interconnect"));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace mekong::worker
