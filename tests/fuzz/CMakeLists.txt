# Only run.sh, which configures with Clang, builds these.
foreach(name checkpoint reply template tokenizer)
  add_executable(${name}_fuzzer ${name}_fuzzer.cc)
  target_link_libraries(${name}_fuzzer PRIVATE mekong_text)
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
endforeach()
