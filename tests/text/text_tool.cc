// Lets the Python tests call coordinator/text. Each line of input is a JSON request, and each line of output
// its answer, or {"error": MESSAGE}. See tests/support/text_tool.py.
#include <ctime>
#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/status/status_macros.h"
#include "coordinator/text/chat_template.h"
#include "coordinator/text/json.h"

namespace mekong::coordinator {
namespace {

using Json = nlohmann::ordered_json;

class TextTool {
 public:
  absl::Status Answer(const Json& request, Json& answer) {
    const std::string command = request["command"];
    if (command == "load") return Load(request);
    if (command == "encode") return Encode(request, answer);
    if (command == "render") return Render(request, answer);
    answer["text"] = tokenizer_->Decode(request["ids"].get<std::vector<int32_t>>());
    return absl::OkStatus();
  }

 private:
  absl::Status Load(const Json& request) {
    ABSL_ASSIGN_OR_RETURN(checkpoint::TokenizerFiles files,
                          checkpoint::ReadTokenizerFiles(request["folder"]));
    if (!request["template"].is_null()) files.chat_template = request["template"];
    ABSL_ASSIGN_OR_RETURN(tokenizer_, Tokenizer::Create(std::move(files)));
    ABSL_ASSIGN_OR_RETURN(chat_, ChatTemplate::Load(*tokenizer_));
    return absl::OkStatus();
  }

  absl::Status Encode(const Json& request, Json& answer) const {
    std::vector<std::vector<int32_t>> ids;
    const std::clock_t start = std::clock();
    for (const Json& text : request["texts"]) {
      ABSL_ASSIGN_OR_RETURN(ids.emplace_back(), tokenizer_->Encode(text.get_ref<const std::string&>()));
    }
    answer["seconds"] = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
    answer["ids"] = ids;
    return absl::OkStatus();
  }

  absl::Status Render(const Json& request, Json& answer) const {
    const auto ending = static_cast<ChatEnding>(request["ending"].get<int>());
    ABSL_ASSIGN_OR_RETURN(const ChatPrompt prompt,
                          chat_->Render(request["messages"], request["tools"], request["variables"], ending));
    answer = {{"ids", prompt.tokens},
              {"text", tokenizer_->Decode(prompt.tokens)},
              {"forks", prompt.forks},
              {"starts_in_reasoning", prompt.reply.starts_in_reasoning},
              {"xml_calls", prompt.reply.call_syntax == CallSyntax::kXml}};
    return absl::OkStatus();
  }

  std::unique_ptr<Tokenizer> tokenizer_;
  std::unique_ptr<ChatTemplate> chat_;
};

}  // namespace
}  // namespace mekong::coordinator

int main() {
  mekong::coordinator::TextTool tool;
  for (std::string line; std::getline(std::cin, line);) {
    auto answer = nlohmann::ordered_json::object();
    const absl::Status status = tool.Answer(mekong::coordinator::ParseJson(line).value(), answer);
    if (!status.ok()) answer["error"] = status.message();
    std::cout << answer << '\n' << std::flush;
  }
}
