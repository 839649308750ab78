mekong_test(checkpoint SOURCES config_test.cc planner_test.cc weight_loader_test.cc DEPS mekong_weight_loader)
target_compile_options(checkpoint_test PRIVATE -O0)
