cmake_minimum_required(VERSION 3.28)
project(Mekong VERSION 0.1.0 LANGUAGES C CXX)

option(MEKONG_CUDA "Build the CUDA backend" OFF)
option(MEKONG_TESTS "Offer the `tests` target" ON)

include(cmake/Conventions.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(process)
add_subdirectory(proto)
add_subdirectory(kernels)
add_subdirectory(parallel)
add_subdirectory(checkpoint)
add_subdirectory(worker)
add_subdirectory(coordinator)
add_subdirectory(cli)
add_subdirectory(deploy)

if(MEKONG_TESTS)
  enable_testing()
  add_subdirectory(tests EXCLUDE_FROM_ALL)
endif()
