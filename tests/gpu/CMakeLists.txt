mekong_library(random_weights SOURCES random_weights.cc DEPS mekong_checkpoint mekong_random_rows mekong_worker)
target_compile_options(mekong_random_weights PRIVATE -O0)

# Each program here is built twice: gpu_NAME on the real backend, and fiber_NAME on host fibers.
add_library(mekong_gpu_ops OBJECT device_test.cc test_device.cc)
add_library(mekong_gpu_nccl OBJECT nccl_test.cc)
add_library(mekong_gpu_benchmark OBJECT benchmark.cc tracing_device.cc)
target_link_libraries(mekong_gpu_benchmark PUBLIC mekong_random_weights absl::flags absl::flags_parse)
foreach(name ops nccl benchmark)
  target_link_libraries(mekong_gpu_${name} PUBLIC mekong_base GTest::gmock)
  target_compile_options(mekong_gpu_${name} PRIVATE -O0)
endforeach()

function(mekong_gpu_program name)
  add_executable(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_dependencies(tests ${name})
endfunction()

function(mekong_gpu_programs prefix backend)
  mekong_test(${prefix}_ops DEPS mekong_gpu_ops mekong_op_suite ${backend})
  mekong_test(${prefix}_nccl DEPS mekong_gpu_nccl ${backend})
  set_tests_properties(${prefix}_ops ${prefix}_nccl PROPERTIES SKIP_REGULAR_EXPRESSION "This host lacks the device")
  mekong_gpu_program(${prefix}_benchmark)
  target_link_libraries(${prefix}_benchmark PRIVATE mekong_gpu_benchmark ${backend})
endfunction()

mekong_gpu_programs(gpu mekong_kernels_cuda)
mekong_gpu_programs(fiber mekong_kernels_fibers)
add_test(NAME fiber_ops_portable COMMAND fiber_ops_test)
set_tests_properties(fiber_ops_portable PROPERTIES ENVIRONMENT MEKONG_FIBERS_CAPABILITY=80)

# A source has one language in a folder, so fiber_ptx_probe is declared in tests/fibers.
if(MEKONG_CUDA)
  mekong_gpu_program(gpu_ptx_probe ptx_probe.cu)
endif()
