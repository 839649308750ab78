set(jinja_sources jinja/builtins.cc jinja/lexer.cc jinja/operators.cc jinja/print.cc jinja/strings.cc
                  jinja/syntax.cc jinja/template.cc jinja/value.cc)
set(json_sources chat_template.cc conversation.cc json.cc json_call_parser.cc tool_schema.cc xml_call_parser.cc)
set(token_sources byte_pairs.cc nfc.cc reply_parser.cc splitter.cc text_stream.cc tokenizer.cc utf8.cc)
mekong_library(text
  SOURCES ${jinja_sources} ${json_sources} ${token_sources}
  DEPS mekong_tokenizer_files nlohmann_json::nlohmann_json PkgConfig::pcre2 PkgConfig::utf8proc)

set(grammar_sources grammar/number_grammar.cc grammar/regex.cc grammar/reply_grammar.cc grammar/schema_algebra.cc
                    grammar/schema_grammar.cc grammar/string_grammar.cc)
mekong_library(constraint_compiler
  SOURCES constraint_compiler.cc grammar/bounded_process.cc ${grammar_sources}
  DEPS mekong_grammar_codec mekong_step_proto mekong_text)
target_compile_options(mekong_constraint_compiler PRIVATE -O1)

# These files spend most of their compile time on the headers and templates that they share.
set_target_properties(mekong_text mekong_constraint_compiler PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(group grammar jinja json token)
  set_source_files_properties(${${group}_sources} PROPERTIES UNITY_GROUP ${group})
endforeach()
