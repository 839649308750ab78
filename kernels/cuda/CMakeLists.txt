# The backend, with its communicator. tests/fibers builds the same sources for the host.
file(GLOB kernel_sources CONFIGURE_DEPENDS *.cu)
set(MEKONG_CUDA_SOURCES ${kernel_sources} ${CMAKE_CURRENT_SOURCE_DIR}/device.cc
    ${CMAKE_CURRENT_SOURCE_DIR}/launcher.cc ${PROJECT_SOURCE_DIR}/parallel/nccl_communicator.cc CACHE INTERNAL "")

if(NOT MEKONG_CUDA)
  mekong_library(kernels_cuda SOURCES absent.cc ${PROJECT_SOURCE_DIR}/parallel/nccl_absent.cc)
  return()
endif()

# NCCL lies in the toolkit, beside it (conda-forge), or among the system's libraries.
cmake_path(SET prefix NORMALIZE ${CMAKE_CUDA_COMPILER}/../..)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${prefix}include REQUIRED)
find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR} ${prefix}lib REQUIRED)

mekong_library(kernels_cuda SOURCES ${MEKONG_CUDA_SOURCES} DEPS CUDA::cudart_static CUDA::nvtx3 ${NCCL_LIBRARY})
# Searched last, so that no other header of that folder hides one of the build environment's.
target_compile_options(mekong_kernels_cuda PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-idirafter${NCCL_INCLUDE_DIR}>)
