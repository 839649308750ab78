# Built with the tests, and run by hand: see docs/performance.md.
mekong_library(byte_peak SOURCES byte_peak.cc DEPS hwy::hwy)
target_compile_definitions(mekong_byte_peak PRIVATE
  $<TARGET_PROPERTY:mekong_kernels_cpu_integers,COMPILE_DEFINITIONS>)
mekong_library(benchmark_limits SOURCES limits.cc DEPS mekong_byte_peak mekong_kernels_cpu absl::flags absl::flags_parse)
mekong_library(benchmark_floors SOURCES floors.cc DEPS mekong_benchmark_limits mekong_checkpoint mekong_planner)

foreach(name cpu_ops cpu_steps floor)
  add_executable(${name}_benchmark ${name}.cc)
  target_link_libraries(${name}_benchmark PRIVATE mekong_benchmark_limits)
  target_compile_options(${name}_benchmark PRIVATE -O1)
  set_target_properties(${name}_benchmark PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_dependencies(tests ${name}_benchmark)
endforeach()
target_link_libraries(cpu_ops_benchmark PRIVATE mekong_random_rows)
target_link_libraries(cpu_steps_benchmark PRIVATE mekong_benchmark_floors mekong_worker mekong_kernels_cuda)
target_link_libraries(floor_benchmark PRIVATE mekong_benchmark_floors)

add_executable(avx2_worker avx2_worker.cc $<TARGET_OBJECTS:mekong_worker_main>)
target_link_libraries(avx2_worker PRIVATE mekong_worker_main mekong_kernels_cuda)
set_target_properties(avx2_worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_dependencies(tests avx2_worker)
