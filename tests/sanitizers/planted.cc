// Makes the mistake that its argument names, so that `./run sanitize` can show that such a mistake is
// reported.
#include <grpcpp/generic/callback_generic_service.h>
#include <grpcpp/generic/generic_stub_callback.h>
#include <grpcpp/grpcpp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdlib>
#include <map>
#include <string_view>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

namespace {

volatile int shared = INT_MAX;
int* volatile block;

// Orders two threads in time, in a way that makes nothing safe.
std::atomic<bool> turn;
void PassTurn() { turn.store(true, std::memory_order_relaxed); }
void AwaitTurn() {
  while (!turn.load(std::memory_order_relaxed)) usleep(1000);
}

void WriteUnderTheWrongMutex() {
  absl::Mutex first, second;
  const std::jthread thread([&] {
    absl::MutexLock lock(first);
    shared = 1;
    PassTurn();
  });
  AwaitTurn();
  absl::MutexLock lock(second);
  shared = 2;
}

void RaceWithACallback() {
  struct Service : grpc::CallbackGenericService {
    grpc::ServerGenericBidiReactor* CreateReactor(grpc::GenericCallbackServerContext* context) override {
      shared = 1;
      PassTurn();
      return CallbackGenericService::CreateReactor(context);
    }
  } service;
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  const auto server = builder.RegisterCallbackGenericService(&service).BuildAndStart();
  const std::jthread thread([] {
    AwaitTurn();
    shared = 2;
  });

  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  grpc::GenericStubCallback stub(grpc::CreateCustomChannel(absl::StrCat("127.0.0.1:", port),
                                                           grpc::InsecureChannelCredentials(), arguments));
  grpc::ClientContext context;
  const grpc::Slice text("request");
  grpc::ByteBuffer request(&text, 1), response;
  absl::Notification done;
  stub.UnaryCall(&context, "/any/method", {}, &request, &response,
                 [&](const grpc::Status&) { done.Notify(); });
  done.WaitForNotification();
}

void UseAfterFree() {
  block = new int;
  delete block;
  *block = 1;  // NOLINT(clang-analyzer-cplusplus.NewDelete)
}

void Overflow() { shared = shared + 1; }

void Leak() {
  for (int i = 0; i < 10; ++i) block = new int;
}

}  // namespace

// In a child that has no standard error and whose status nobody reads, as a report must not depend on those.
int main(int, char** argv) {
  const std::map<std::string_view, void (*)()> mistakes = {
      {"wrong-mutex", WriteUnderTheWrongMutex},
      {"callback-race", RaceWithACallback},
      {"use-after-free", UseAfterFree},
      {"overflow", Overflow},
      {"leak", Leak},
  };
  if (fork() == 0) {
    close(STDERR_FILENO);
    mistakes.at(argv[1])();
    std::quick_exit(0);
  }
  wait(nullptr);
}
