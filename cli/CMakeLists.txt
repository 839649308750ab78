mekong_library(client SOURCES client.cc reply_printer.cc DEPS mekong_inference_grpc)
target_compile_options(mekong_client PRIVATE -O1)

add_executable(mekong
  bench.cc
  bench_load.cc
  bench_report.cc
  connection.cc
  main.cc
  plan.cc
  serve.cc
  talk.cc
)
target_link_libraries(mekong PRIVATE
  mekong_client
  mekong_locate
  mekong_program
  mekong_server
)
if(NOT MEKONG_SANITIZER STREQUAL thread)
  add_dependencies(mekong mekong-worker)  # it starts the one beside it, which must be of the same build
endif()
