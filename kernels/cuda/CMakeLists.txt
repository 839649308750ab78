# The backend, with its communicator. tests/fibers builds the same sources for the host.
file(GLOB kernel_sources CONFIGURE_DEPENDS *.cu)
set(MEKONG_CUDA_KERNELS ${kernel_sources} CACHE INTERNAL "")

if(NOT MEKONG_CUDA)
  mekong_library(kernels_cuda SOURCES absent.cc ${PROJECT_SOURCE_DIR}/parallel/nccl_absent.cc)
  return()
endif()
