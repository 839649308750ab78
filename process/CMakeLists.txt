# Parsing flags takes no time worth optimising, and CLI11 is slow to compile.
mekong_library(program SOURCES program.cc cli11.cc DEPS CLI11::CLI11)
target_compile_definitions(mekong_program PUBLIC CLI11_COMPILE PRIVATE MEKONG_VERSION="${PROJECT_VERSION}")
target_compile_options(mekong_program PUBLIC -O1)

mekong_library(files SOURCES file.cc quoted.cc)
mekong_library(process SOURCES confined.cc credentials.cc supervisor.cc DEPS OpenSSL::Crypto)
