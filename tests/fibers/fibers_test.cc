// Plants the mistakes that the fibers exist to catch.
#include <cuda_runtime.h>

#include "gtest/gtest.h"
#include "kernels/cuda/ptx.h"

namespace mekong::kernels::cuda {
namespace {

constexpr int kThreads = 128;

// Runs `kernels` back to back on memory that holds zeros, and gives its first value.
int RunKernels(std::initializer_list<void (*)(int*)> kernels, size_t shared_bytes = 1024) {
  cudaStream_t stream;
  void *device, *host;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cudaMalloc(&device, 16);
  cudaMallocHost(&host, 16);
  cudaMemsetAsync(device, 0, 16, stream);
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization, {1}};
  const cudaLaunchConfig_t config = {dim3(1), dim3(kThreads), shared_bytes, stream, &early, 1};
  for (const auto kernel : kernels) cudaLaunchKernelEx(&config, kernel, static_cast<int*>(device));
  cudaMemcpyAsync(host, device, 16, cudaMemcpyDefault, stream);
  cudaStreamDestroy(stream);
  return *static_cast<int*>(host);
}

template <bool kBarrier>
void CountNeighbours(int* out) {
  WaitForPreviousKernel();
  auto& marks = Shared<int[kThreads]>();
  marks[threadIdx.x] = 1;
  if (kBarrier) __syncthreads();
  atomicAdd(out, marks[threadIdx.x ^ 32] == 1);
}

TEST(FibersTest, AMissingBarrierShows) {
  EXPECT_EQ(RunKernels({CountNeighbours<true>}), kThreads);
  EXPECT_LT(RunKernels({CountNeighbours<false>}), kThreads);
}

template <int kPending>
void CopyZeros(int* out) {
  WaitForPreviousKernel();
  if (threadIdx.x > 0) return;
  CopyAsync(&Shared<int>(), out);
  CommitCopies();
  WaitForCopies<kPending>();
  *out = Shared<int>();
}

TEST(FibersTest, ACopyLandsOnlyWhenItIsWaitedFor) {
  EXPECT_EQ(RunKernels({CopyZeros<0>}), 0);
  EXPECT_EQ(RunKernels({CopyZeros<1>}), -1);
}

template <bool kReadsEarly>
void Increment(int* out) {
  const int early = *out;
  WaitForPreviousKernel();
  if (threadIdx.x == 0) *out = (kReadsEarly ? early : *out) + 1;
}

TEST(FibersTest, AReadBeforeTheWaitMissesThePreviousKernel) {
  EXPECT_EQ(RunKernels({Increment<false>, Increment<false>}), 2);
  EXPECT_EQ(RunKernels({Increment<false>, Increment<true>}), 1);
}

template <bool kOpensEarly>
void PassesOn(int* /*out*/) {
  if (kOpensEarly) LetNextKernelStart();
  WaitForPreviousKernel();
}

TEST(FibersTest, AKernelThatOpensEarlyLetsTheNextOneOverlapTwo) {
  EXPECT_EQ(RunKernels({Increment<false>, PassesOn<false>, Increment<true>}), 2);
  EXPECT_EQ(RunKernels({Increment<false>, PassesOn<true>, Increment<true>}), 1);
}

void AwaitsACount(int* out) {
  WaitForCount(out, 2);
  WaitForPreviousKernel();
}

void NeverWaits(int* /*out*/) {}

void Diverges(int* /*out*/) {
  WaitForPreviousKernel();
  if (threadIdx.x > 0) Ballot(true);
}

void OverrunsSharedMemory(int* /*out*/) {
  WaitForPreviousKernel();
  (&Shared<int>())[256] = 0;
}

TEST(FibersDeathTest, MistakesInKernelsEndTheProcess) {
  EXPECT_DEATH(RunKernels({NeverWaits}), "without WaitForPreviousKernel");
  EXPECT_DEATH(RunKernels({Increment<false>, AwaitsACount}), "never reaches");
  EXPECT_DEATH(RunKernels({Diverges}), "deadlock");
  EXPECT_DEATH(RunKernels({OverrunsSharedMemory}), "past the shared memory|AddressSanitizer");
  EXPECT_DEATH(RunKernels({Increment<false>}, 49 * 1024), "dynamicSmemBytes");
}

TEST(FibersDeathTest, MistakesOfTheHostEndTheProcess) {
  cudaStream_t stream;
  void* device;
  int pageable = 0;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cudaMalloc(&device, sizeof(int));
  EXPECT_DEATH(*static_cast<volatile int*>(device) = 1, "");
  EXPECT_DEATH(cudaMemcpyAsync(device, &pageable, sizeof(int), cudaMemcpyDefault, stream), "pinned memory");
  EXPECT_DEATH((cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), cudaStreamSynchronize(stream)),
               "while it is captured");
}

}  // namespace
}  // namespace mekong::kernels::cuda
