// The input is a chat template.
#include <nlohmann/json.hpp>

#include "absl/log/check.h"
#include "coordinator/text/conversation.h"
#include "coordinator/text/jinja/template.h"
#include "coordinator/text/json.h"
#include "coordinator/text/utf8.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace mekong::coordinator;
  static const jinja::Dict kVariables = {
      {jinja::Word("messages"), *ReadMessages(*ParseJson(R"([{"role": "user", "content": " Hà Nội 😀\n"},
           {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": [1.5, null]}}}]},
           {"role": "tool", "content": "x"}])"),
                                              {})}};
  const auto parsed = jinja::Template::Parse({data, size});
  if (!parsed.ok()) return 0;
  const auto text = parsed->Render(kVariables, /*max_steps=*/5000);
  CHECK(IsValidUtf8(text.ok() ? text->bytes() : text.status().message()));
  return 0;
}
