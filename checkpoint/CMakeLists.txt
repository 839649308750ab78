mekong_library(checkpoint
  SOURCES checkpoint.cc config.cc generation_defaults.cc json_file.cc rope.cc safetensors.cc tensor_check.cc
          tensor_table.cc vision_config.cc weight_bytes.cc
  DEPS mekong_model_proto mekong_planner absl::crc32c hwy::hwy nlohmann_json::nlohmann_json)
target_compile_options(mekong_checkpoint PRIVATE -O1)

mekong_library(tokenizer_files SOURCES tokenizer_files.cc DEPS mekong_checkpoint simdjson::simdjson)
mekong_library(grammar_codec SOURCES grammar_codec.cc DEPS mekong_tokenizer_files PkgConfig::zstd xgrammar)
target_include_directories(mekong_grammar_codec SYSTEM PUBLIC ${XGRAMMAR_SOURCE_DIR})

mekong_library(locate SOURCES hub.cc hub_blobs.cc hub_client.cc locate.cc
  DEPS mekong_checkpoint CURL::libcurl OpenSSL::Crypto indicators::indicators)
target_compile_options(mekong_locate PRIVATE -O1)

# `--model demo` lies at the same place relative to build/bin as to an installed bin/.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/mekong)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/demo/model ${PROJECT_BINARY_DIR}/share/mekong/demo SYMBOLIC)
