# The CUDA backend's own sources, built by the host compiler against stand-ins for CUDA and NCCL.
option(MEKONG_FIBERS_ASAN "Run the kernels on host fibers under AddressSanitizer" OFF)

mekong_library(kernels_fibers
  SOURCES ${MEKONG_CUDA_SOURCES} block.cc memory.cc nccl.cc ptx_twins.cc runtime.cc
  DEPS Boost::context absl::symbolize)
target_include_directories(mekong_kernels_fibers BEFORE PUBLIC include)

# A misaligned access faults on a GPU, so it must here too.
set(kernel_options -fno-strict-aliasing -Wno-unknown-pragmas -fsanitize=alignment -fsanitize-trap=alignment)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  list(APPEND kernel_options -march=x86-64-v3)
endif()
target_compile_options(mekong_kernels_fibers PRIVATE ${kernel_options})
set_source_files_properties(ptx_twins.cc block.cc PROPERTIES COMPILE_OPTIONS -fno-sanitize=alignment)
set(kernels ${MEKONG_CUDA_SOURCES})
list(FILTER kernels INCLUDE REGEX "\\.cu$")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -O1)
if(MEKONG_FIBERS_ASAN)
  target_compile_options(mekong_kernels_fibers PRIVATE -fsanitize=address -g1)
  target_link_options(mekong_kernels_fibers INTERFACE -fsanitize=address)
endif()

mekong_test(fiber_ops SOURCES ../kernels/cuda_main.cc DEPS mekong_op_suite mekong_kernels_fibers)

add_executable(mekong-worker-fibers $<TARGET_OBJECTS:mekong_worker_main>)
target_link_libraries(mekong-worker-fibers PRIVATE mekong_worker_main mekong_kernels_fibers)
set_target_properties(mekong-worker-fibers PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_dependencies(tests mekong-worker-fibers)
