// Ranks are processes of one host, joined by Unix sockets. As with NCCL, a lost peer shows as an asynchronous
// error while the stream stays blocked until the communicator is aborted.
//
// MEKONG_FIBERS_NCCL=22809 gives it the faults of that version, whose all-gathers on a symmetric window
// neither wait for the kernel before them nor notice an abort.
#include <nccl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "tests/fibers/runtime.h"

namespace mekong::fibers {
namespace {

int Version() {
  const char* chosen = std::getenv("MEKONG_FIBERS_NCCL");
  return chosen != nullptr ? std::stoi(chosen) : 23007;
}

class Mesh {
 public:
  Mesh(const ncclUniqueId& id, int rank, int ranks) : id_(id), rank_(rank), peers_(ranks, -1) {
    listener_ = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    const sockaddr_un address = Address(rank);
    PCHECK(bind(listener_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0);
    PCHECK(listen(listener_, ranks) == 0);
  }

  int rank() const { return rank_; }
  int ranks() const { return peers_.size(); }
  bool lost_peer() const { return lost_peer_; }
  bool closed() const { return listener_ < 0; }

  // Each rank dials the lower ones. True once all are connected.
  bool Connect() {
    for (int peer = 0; peer < rank_; ++peer) {
      if (peers_[peer] < 0) peers_[peer] = Dial(peer);
    }
    for (int link; (link = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
      if (int peer; read(link, &peer, sizeof(peer)) == sizeof(peer)) peers_.at(peer) = link;
    }
    return std::ranges::count(peers_, -1) == 1;
  }

  void Close() {
    for (const int link : peers_) {
      if (link >= 0) close(link);
    }
    close(std::exchange(listener_, -1));
  }

  // Both give how many bytes could be moved without waiting.
  size_t Send(int peer, const void* from, size_t bytes) {
    return bytes > 0 ? Moved(send(peers_[peer], from, bytes, MSG_DONTWAIT | MSG_NOSIGNAL)) : 0;
  }
  size_t Receive(int peer, void* to, size_t bytes) {
    return bytes > 0 ? Moved(recv(peers_[peer], to, bytes, MSG_DONTWAIT)) : 0;
  }

 private:
  // In the abstract namespace, so no file is left behind.
  sockaddr_un Address(int rank) const {
    sockaddr_un address = {.sun_family = AF_UNIX};
    std::snprintf(address.sun_path + 1, sizeof(address.sun_path) - 1, "%.64s-%d", id_.internal, rank);
    return address;
  }

  int Dial(int peer) const {
    const int link = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const sockaddr_un address = Address(peer);
    if (connect(link, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0 &&
        send(link, &rank_, sizeof(rank_), MSG_NOSIGNAL) > 0) {
      return link;
    }
    close(link);
    return -1;
  }

  size_t Moved(ssize_t result) {
    lost_peer_ |= result == 0 || (result < 0 && errno != EAGAIN);
    return std::max<ssize_t>(result, 0);
  }

  ncclUniqueId id_;
  int rank_;
  int listener_;
  std::vector<int> peers_;
  bool lost_peer_ = false;
};

// Rank r is sent the bytes at from + r * stride, and its own arrive at to + r * bytes.
struct Transfer {
  bool operator()() {
    if (mesh->closed()) return abortable;
    bool done = true;
    for (int peer = 0; peer < mesh->ranks(); ++peer) {
      const std::byte* source = from + peer * stride;
      std::byte* target = to + peer * bytes;
      if (peer == mesh->rank()) {
        std::memmove(target, source, bytes);
        continue;
      }
      sent[peer] += mesh->Send(peer, source + sent[peer], bytes - sent[peer]);
      received[peer] += mesh->Receive(peer, target + received[peer], bytes - received[peer]);
      done &= sent[peer] == bytes && received[peer] == bytes;
    }
    return done;
  }

  std::shared_ptr<Mesh> mesh;
  const std::byte* from;
  size_t stride;
  std::byte* to;
  size_t bytes;
  bool abortable;
  std::vector<size_t> sent = std::vector<size_t>(mesh->ranks()), received = sent;
};

}  // namespace
}  // namespace mekong::fibers

using namespace mekong::fibers;

struct ncclComm {
  // Each call must be polled to its end before the next.
  ncclResult_t Begin() {
    CHECK(!std::exchange(busy, true)) << "the communicator's previous call is still in progress";
    return ncclInProgress;
  }

  ncclResult_t Exchange(const void* from, size_t stride, void* to, size_t bytes, cudaStream_t stream) {
    KindOf(from, stride * (mesh->ranks() - 1) + bytes);
    const bool symmetric =
        KindOf(to, bytes * mesh->ranks()) == Memory::Kind::kCollective && has_window && stride == 0;
    Enqueue(stream,
            Transfer{mesh, static_cast<const std::byte*>(from), stride, static_cast<std::byte*>(to), bytes,
                     !symmetric || Version() >= 22907},
            /*starts_early=*/symmetric && Version() < 23007);
    return Begin();
  }

  std::shared_ptr<Mesh> mesh;
  bool connected = false, busy = false, has_window = false;
};

ncclResult_t ncclGetVersion(int* version) {
  *version = Version();
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited" : "system error";
}
const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclMemAlloc(void** pointer, size_t bytes) {
  return Allocate(pointer, bytes, Memory::Kind::kCollective) == cudaSuccess ? ncclSuccess : ncclSystemError;
}
ncclResult_t ncclMemFree(void* pointer) {
  Free(pointer, Memory::Kind::kCollective);
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  std::snprintf(id->internal, sizeof(id->internal), "mekong-fibers-%d-%u", getpid(), std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  CHECK(!config->blocking);
  *comm = new ncclComm{std::make_shared<Mesh>(id, rank, ranks)};
  return (*comm)->Begin();
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  comm->connected = comm->connected || comm->mesh->Connect();
  comm->busy = !comm->connected;
  *state = comm->busy ? ncclInProgress : comm->mesh->lost_peer() ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->mesh->Close();
  FinishAllWork();
  CHECK_EQ(comm->mesh.use_count(), 1) << "NCCL would wait for ever for a graph that uses the communicator";
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t bytes, ncclWindow_t* /*window*/,
                                    int /*flags*/) {
  CHECK(KindOf(buffer, bytes) == Memory::Kind::kCollective) << "a window must come from ncclMemAlloc";
  comm->has_window = true;
  return comm->Begin();
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t /*type*/, ncclComm_t comm,
                           cudaStream_t stream) {
  return comm->Exchange(from, 0, to, count, stream);
}

ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t /*type*/, ncclComm_t comm,
                          cudaStream_t stream) {
  CHECK_NE(from, to) << "an all-to-all cannot be done in place";
  return comm->Exchange(from, count, to, count, stream);
}
