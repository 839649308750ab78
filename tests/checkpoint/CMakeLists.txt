mekong_test(checkpoint SOURCES config_test.cc planner_test.cc weight_loader_test.cc DEPS mekong_weight_loader)
target_compile_options(checkpoint_test PRIVATE -O0)

add_executable(decode_weights decode_weights.cc)
target_link_libraries(decode_weights PRIVATE mekong_checkpoint)
target_compile_options(decode_weights PRIVATE -O0)
set_target_properties(decode_weights PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_dependencies(tests decode_weights)
