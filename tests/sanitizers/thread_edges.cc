// Tells ThreadSanitizer of the synchronisation inside Abseil and gRPC, whose libraries are not instrumented.
// The linker sends our calls of each function `f` to `__wrap_f`. This file is not instrumented either.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#include <dlfcn.h>
#include <link.h>
#include <sanitizer/tsan_interface.h>

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>

namespace {

// What Abseil takes by value.
using KernelTimeout = uint64_t;
struct Duration {
  uint64_t high, low;
};

// Runs `wait`, which ends with the mutex locked.
template <typename Wait>
bool Lock(void* mutex, Wait wait) {
  __tsan_mutex_pre_lock(mutex, 0);
  const bool result = wait();
  __tsan_mutex_post_lock(mutex, 0, 0);
  return result;
}

// Runs `wait`, which gives the mutex up for a while.
template <typename Wait>
bool Relock(void* mutex, Wait wait) {
  __tsan_mutex_pre_unlock(mutex, 0);
  __tsan_mutex_post_unlock(mutex, 0);
  return Lock(mutex, wait);
}

// The flag that a Notification's inline functions read. It follows a mutex.
void* Flag(void* notification) { return static_cast<intptr_t*>(notification) + 1; }

// gRPC counts as one queue: what we did before handing it work comes before each callback that begins later.
// So two callbacks are seen to race only if they overlap, but any race with a thread of ours is seen.
char grpc_queue;

// Where the code of each of gRPC's libraries lies. The rest are empty.
using Segments = std::array<std::pair<uintptr_t, uintptr_t>, 8>;
const Segments kGrpcCode = [] {
  Segments found = {};
  auto* next = found.begin();
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* cursor) {
        if (std::strstr(library->dlpi_name, "/libgrpc") == nullptr) return 0;
        for (const auto& part : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
          if ((part.p_flags & PF_X) == 0) continue;
          const uintptr_t begin = library->dlpi_addr + part.p_vaddr;
          *(*static_cast<Segments::pointer*>(cursor))++ = {begin, begin + part.p_memsz};
        }
        return 0;
      },
      &next);
  return found;
}();

bool IsInGrpc(uintptr_t address) {
  for (const auto& [begin, end] : kGrpcCode) {
    if (address >= begin && address < end) return true;
  }
  return false;
}

constexpr size_t kMaxDepth = 1 << 14;
thread_local size_t depth = 0;
thread_local std::bitset<kMaxDepth> called_by_grpc;  // for each of our functions on the stack
thread_local int open_callbacks = 0;

// The library's own function of a name that we define too.
template <typename Function>
Function* Next(Function*, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

// Declares the library's function and begins the definition of its stand-in.
#define WRAP(Result, symbol, ...)                 \
  extern "C" Result __real_##symbol(__VA_ARGS__); \
  extern "C" Result __wrap_##symbol(__VA_ARGS__)

// The compiler puts these two around every function of ours, which shows where gRPC's callbacks begin and
// end.
WRAP(void, __tsan_func_entry, uintptr_t caller) {
  const bool callback = IsInGrpc(caller);
  called_by_grpc[depth++ % kMaxDepth] = callback;
  open_callbacks += callback;
  if (callback) __tsan_acquire(&grpc_queue);
  __real___tsan_func_entry(caller);
}

WRAP(void, __tsan_func_exit) {
  __real___tsan_func_exit();
  if (!called_by_grpc[--depth % kMaxDepth]) return;
  --open_callbacks;
  __tsan_release(&grpc_queue);
}

// A callback drops its reference to a call before it returns, and the library may then drop the last.
WRAP(int32_t, __tsan_atomic32_fetch_sub, void* counter, int32_t amount, int order) {
  if (open_callbacks > 0) __tsan_release(&grpc_queue);
  return __real___tsan_atomic32_fetch_sub(counter, amount, order);
}

// gRPC's C++ library calls these four too, so they are interposed instead.
extern "C" int grpc_call_start_batch(void* call, const void* ops, size_t count, void* tag, void* reserved) {
  static auto* const next = Next(grpc_call_start_batch, __func__);
  __tsan_release(&grpc_queue);
  return next(call, ops, count, tag, reserved);
}

extern "C" void grpc_call_unref(void* call) {
  static auto* const next = Next(grpc_call_unref, __func__);
  __tsan_release(&grpc_queue);
  next(call);
}

extern "C" void grpc_server_start(void* server) {
  __tsan_release(&grpc_queue);
  Next(grpc_server_start, __func__)(server);
}

extern "C" void grpc_server_destroy(void* server) {
  Next(grpc_server_destroy, __func__)(server);
  __tsan_acquire(&grpc_queue);
}

// clang-format off
// Under the sanitizer, Abseil's header expects this of its library.
extern "C" void _ZN4absl12lts_202605265Mutex4DtorEv(void* mutex) { __tsan_mutex_destroy(mutex, 0); }

WRAP(void, _ZN4absl12lts_202605265Mutex4lockEv, void* mutex) {
  Lock(mutex, [&] { return __real__ZN4absl12lts_202605265Mutex4lockEv(mutex), true; });
}

WRAP(void, _ZN4absl12lts_202605265Mutex6unlockEv, void* mutex) {
  __tsan_mutex_pre_unlock(mutex, 0);
  __real__ZN4absl12lts_202605265Mutex6unlockEv(mutex);
  __tsan_mutex_post_unlock(mutex, 0);
}

WRAP(void, _ZN4absl12lts_2026052619ReleasableMutexLock7ReleaseEv, void** held) {
  __wrap__ZN4absl12lts_202605265Mutex6unlockEv(std::exchange(*held, nullptr));
}

WRAP(bool, _ZN4absl12lts_202605265Mutex14LockWhenCommonERKNS0_9ConditionENS0_24synchronization_internal13KernelTimeoutEb,
     void* mutex, const void* condition, KernelTimeout timeout, bool write) {
  return Lock(mutex, [&] {
    return __real__ZN4absl12lts_202605265Mutex14LockWhenCommonERKNS0_9ConditionENS0_24synchronization_internal13KernelTimeoutEb(
        mutex, condition, timeout, write);
  });
}

WRAP(bool, _ZN4absl12lts_202605265Mutex11AwaitCommonERKNS0_9ConditionENS0_24synchronization_internal13KernelTimeoutE,
     void* mutex, const void* condition, KernelTimeout timeout) {
  return Relock(mutex, [&] {
    return __real__ZN4absl12lts_202605265Mutex11AwaitCommonERKNS0_9ConditionENS0_24synchronization_internal13KernelTimeoutE(
        mutex, condition, timeout);
  });
}

WRAP(bool, _ZN4absl12lts_202605267CondVar10WaitCommonEPNS0_5MutexENS0_24synchronization_internal13KernelTimeoutE,
     void* variable, void* mutex, KernelTimeout timeout) {
  return Relock(mutex, [&] {
    return __real__ZN4absl12lts_202605267CondVar10WaitCommonEPNS0_5MutexENS0_24synchronization_internal13KernelTimeoutE(
        variable, mutex, timeout);
  });
}

WRAP(void, _ZN4absl12lts_2026052612Notification6NotifyEv, void* notification) {
  __tsan_release(Flag(notification));
  __real__ZN4absl12lts_2026052612Notification6NotifyEv(notification);
}

WRAP(void, _ZNK4absl12lts_2026052612Notification19WaitForNotificationEv, void* notification) {
  __real__ZNK4absl12lts_2026052612Notification19WaitForNotificationEv(notification);
  __tsan_acquire(Flag(notification));
}

WRAP(bool, _ZNK4absl12lts_2026052612Notification30WaitForNotificationWithTimeoutENS0_8DurationE,
     void* notification, Duration timeout) {
  const bool notified =
      __real__ZNK4absl12lts_2026052612Notification30WaitForNotificationWithTimeoutENS0_8DurationE(notification, timeout);
  if (notified) __tsan_acquire(Flag(notification));
  return notified;
}

// The count of references comes first. The library sees only the last one go.
WRAP(void, _ZNK4absl12lts_2026052615status_internal9StatusRep5UnrefEv, int32_t* references) {
  if (__real___tsan_atomic32_fetch_sub(references, 1, __ATOMIC_ACQ_REL) > 1) return;
  *references = 1;
  __real__ZNK4absl12lts_2026052615status_internal9StatusRep5UnrefEv(references);
}
// clang-format on

// These libraries' own calls of malloc, free and memcpy are ordered inside gRPC, out of the sanitizer's
// sight. So is what RunAsync, in gRPC's header, reads before it hands a call's end to another thread.
extern "C" const char* __tsan_default_suppressions() {
  return "race_top:grpc::internal::ServerCallbackCall::RunAsync\n"
         "called_from_lib:libgrpc.so\n"
         "called_from_lib:libgrpc++.so\n"
         "called_from_lib:libgpr.so\n"
         "called_from_lib:libcares.so\n"
         "called_from_lib:libssl.so\n"
         "called_from_lib:libcrypto.so\n"
         "called_from_lib:libabsl_raw_hash_set.so\n"
         "called_from_lib:libabsl_status.so\n"
         "called_from_lib:libabsl_strings.so\n";
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
