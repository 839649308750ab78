# Compiler settings and the helpers that declare every target.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LINKER_TYPE MOLD)
set(CMAKE_OPTIMIZE_DEPENDENCIES ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE -O2)

# conda-forge's Abseil was built with NDEBUG, and its ABI depends on that.
add_compile_definitions(NDEBUG)
# A fused multiply-add is written where it is meant: the compiler's own choice could differ between two
# copies of a loop, and with it a row's bits between two batch sizes.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra>"
                    "$<$<COMPILE_LANGUAGE:CXX>:-Wno-missing-field-initializers;-Wno-sign-compare;-Wno-psabi>")
include_directories(${PROJECT_SOURCE_DIR})
include_directories(SYSTEM ${PROJECT_BINARY_DIR}/generated)

# mekong_library(NAME SOURCES ... DEPS ...) declares the static library mekong_NAME.
function(mekong_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPS")
  add_library(mekong_${name} STATIC ${arg_SOURCES})
  target_link_libraries(mekong_${name} PUBLIC ${arg_DEPS} mekong_base)
endfunction()

# mekong_test(NAME SOURCES ... DEPS ...) declares the GoogleTest program NAME_test, part of `tests`.
function(mekong_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPS")
  add_executable(${name}_test ${arg_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${arg_DEPS} mekong_base GTest::gmock GTest::gtest_main)
  target_compile_options(${name}_test PRIVATE -O1)
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_dependencies(tests ${name}_test)
  add_test(NAME ${name} COMMAND ${name}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()
