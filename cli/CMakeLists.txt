add_executable(mekong
  main.cc
  serve.cc
)
target_link_libraries(mekong PRIVATE
  mekong_program
)
