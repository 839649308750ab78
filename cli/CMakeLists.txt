add_executable(mekong
  main.cc
  plan.cc
  serve.cc
)
target_link_libraries(mekong PRIVATE
  mekong_locate
  mekong_program
)
