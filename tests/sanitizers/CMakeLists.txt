add_executable(planted planted.cc)
target_link_libraries(planted PRIVATE mekong_base gRPC::grpc++)
set_target_properties(planted PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_dependencies(tests planted)
