mekong_test(engine
  SOURCES cache_test.cc draft_policy_test.cc engine_test.cc fake_worker.cc media_test.cc property_test.cc scheduler_test.cc
          simulation.cc
  DEPS mekong_engine)

add_executable(scheduler_benchmark scheduler_benchmark.cc)
target_link_libraries(scheduler_benchmark PRIVATE mekong_engine)
set_target_properties(scheduler_benchmark PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_dependencies(tests scheduler_benchmark)
