mekong_library(random_rows SOURCES random_rows.cc)

# Each backend's program links this suite and defines MakeTestDevice.
add_library(mekong_op_suite OBJECT
  attention_test.cc
  gated_delta_test.cc
  mixer_reference.cc
  mixer_test.cc
  add_norm_test.cc
  experts_test.cc
  linear_test.cc
  op_test.cc
  sampling_test.cc
  vision_test.cc
)
target_link_libraries(mekong_op_suite PUBLIC mekong_random_rows GTest::gmock)
target_compile_options(mekong_op_suite PRIVATE -O1)

mekong_test(cpu_ops SOURCES cpu_main.cc cpu_threads_test.cc DEPS mekong_op_suite mekong_kernels_cpu)
mekong_test(cpu_runtime SOURCES cpu_runtime_test.cc DEPS mekong_kernels_cpu)
