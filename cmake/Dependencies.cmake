# Every library comes from environment.yml.
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(Boost CONFIG REQUIRED COMPONENTS context)
find_package(CLI11 CONFIG REQUIRED)
find_package(CURL REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(indicators CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(simdjson CONFIG REQUIRED)
pkg_check_modules(codecs REQUIRED IMPORTED_TARGET libjpeg libpng libwebpdemux libwebp)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(ucc REQUIRED IMPORTED_TARGET ucc)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(zstd REQUIRED IMPORTED_TARGET libzstd)

# The parts of Abseil that any file may use.
add_library(mekong_base INTERFACE)
target_link_libraries(mekong_base INTERFACE
  absl::btree absl::check absl::flat_hash_map absl::flat_hash_set absl::log absl::log_initialize
  absl::random_random absl::status absl::status_macros absl::statusor absl::str_format absl::strings
  absl::synchronization absl::time Threads::Threads)
