// mekong generate and mekong chat.
#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <iterator>
#include <memory>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "cli/command.h"
#include "cli/connection.h"
#include "cli/reply_printer.h"
#include "coordinator/text/utf8.h"
#include "process/file.h"

namespace mekong::cli {
namespace {

struct TalkOptions {
  ConnectionOptions connection;
  v1::GenerateRequest request;  // all but the messages
  std::string system;
  bool stats = false;
};

template <typename T>
CLI::Option* AddSamplingFlag(CLI::App& app, TalkOptions& options, const char* name,
                             void (v1::Sampling::*set)(T), const char* help) {
  v1::Sampling* sampling = options.request.mutable_sampling();
  return app.add_option_function<T>(name, [=](const T& value) { (sampling->*set)(value); }, help);
}

void AddTalkFlags(CLI::App& app, TalkOptions& options) {
  using v1::Sampling;
  AddConnectionFlags(app, options.connection);
  app.option_defaults()->group("Reply (the checkpoint has the defaults)");
  app.add_option("--system", options.system, "A system message");
  AddSamplingFlag(app, options, "--max-tokens", &Sampling::set_max_tokens, "The most tokens of a reply");
  AddSamplingFlag(app, options, "--temperature", &Sampling::set_temperature, "0 is greedy");
  AddSamplingFlag(app, options, "--top-k", &Sampling::set_top_k, "0 is no limit");
  AddSamplingFlag(app, options, "--top-p", &Sampling::set_top_p, "1 is no limit");
  AddSamplingFlag(app, options, "--min-p", &Sampling::set_min_p, "0 is no limit");
  AddSamplingFlag(app, options, "--presence-penalty", &Sampling::set_presence_penalty, "0 is none");
  AddSamplingFlag(app, options, "--frequency-penalty", &Sampling::set_frequency_penalty, "0 is none");
  AddSamplingFlag(app, options, "--repetition-penalty", &Sampling::set_repetition_penalty, "1 is none");
  AddSamplingFlag(app, options, "--seed", &Sampling::set_seed, "The same seed gives the same reply");
  v1::GenerateRequest* request = &options.request;
  app.add_option_function<std::string>(
         "--stop", [=](const std::string& stop) { request->mutable_sampling()->add_stop(stop); },
         "Text that ends a reply; may be repeated")
      ->trigger_on_parse();
  app.add_flag_function(
      "--think,!--no-think", [=](int64_t count) { request->mutable_chat()->set_enable_thinking(count > 0); },
      "Reason first. The reasoning goes to standard error");
  app.add_flag("--stats", options.stats, "Print each reply's tokens and speed");
}

// Protobuf would refuse such a string without saying which.
absl::Status CheckText(std::string_view what, std::string_view text) {
  if (coordinator::IsValidUtf8(text)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(what, " is not UTF-8 text"));
}

absl::Status AddMessage(const char* role, std::string_view content, v1::GenerateRequest& request) {
  ABSL_RETURN_IF_ERROR(CheckText(absl::StrCat("the ", role, " message"), content));
  v1::Message& message = *request.mutable_chat()->add_messages();
  message.set_role(role);
  message.set_content(content);
  return absl::OkStatus();
}

absl::StatusOr<v1::GenerateRequest> Opening(const TalkOptions& options) {
  v1::GenerateRequest request = options.request;
  for (const std::string& stop : request.sampling().stop()) ABSL_RETURN_IF_ERROR(CheckText("--stop", stop));
  if (!options.system.empty()) {
    ABSL_RETURN_IF_ERROR(AddMessage("system", options.system, request));
  }
  return request;
}

struct MediaFile {
  std::filesystem::path path;
  bool video;
};

absl::Status Attach(const std::vector<MediaFile>& files, v1::Message& message) {
  for (const auto& [path, video] : files) {
    v1::Attachment& attachment = *message.add_attachments();
    v1::Attachment::File& file = video ? *attachment.mutable_video() : *attachment.mutable_image();
    ABSL_ASSIGN_OR_RETURN(*file.mutable_data(), process::ReadFile(path));
  }
  return absl::OkStatus();
}

absl::Status Generate(const TalkOptions& options, std::string prompt, const std::vector<MediaFile>& files,
                      bool raw) {
  if (prompt == "-") {
    prompt.assign(std::istreambuf_iterator<char>(std::cin), {});
    prompt = absl::StrReplaceAll(absl::StripPrefix(prompt, "\uFEFF"), {{"\r\n", "\n"}});
  }
  if (prompt.empty()) return absl::InvalidArgumentError("the prompt is empty");
  ABSL_ASSIGN_OR_RETURN(v1::GenerateRequest request, Opening(options));
  ABSL_RETURN_IF_ERROR(AddMessage("user", prompt, request));
  ABSL_RETURN_IF_ERROR(Attach(files, *request.mutable_chat()->mutable_messages()->rbegin()));
  if (raw) request.set_text(prompt);
  ABSL_ASSIGN_OR_RETURN(const Connection connection, Connect(options.connection));
  return PrintReply(*connection.client, request, options.stats).status();
}

// A line that ends with a backslash goes on in the next.
bool ReadTurn(bool interactive, std::string& turn) {
  turn.clear();
  for (std::string line;
       (interactive && std::cerr << (turn.empty() ? "> " : "| ")), std::getline(std::cin, line);) {
    std::string_view text = absl::StripTrailingAsciiWhitespace(absl::StripPrefix(line, "\uFEFF"));
    const bool goes_on = absl::ConsumeSuffix(&text, "\\");
    absl::StrAppend(&turn, text, goes_on ? "\n" : "");
    if (!goes_on && !turn.empty()) return true;
  }
  return !turn.empty();
}

absl::Status TakeTurn(Client& client, std::string_view turn, bool stats, v1::GenerateRequest& conversation) {
  v1::GenerateRequest request = conversation;
  ABSL_RETURN_IF_ERROR(AddMessage("user", turn, request));
  ABSL_ASSIGN_OR_RETURN(v1::Message reply, PrintReply(client, request, stats));
  *request.mutable_chat()->add_messages() = std::move(reply);
  conversation = std::move(request);
  return absl::OkStatus();
}

absl::Status Chat(const TalkOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const v1::GenerateRequest opening, Opening(options));
  ABSL_ASSIGN_OR_RETURN(const Connection connection, Connect(options.connection));
  const bool interactive = isatty(STDIN_FILENO);
  if (interactive) std::cerr << "Ctrl-C drops a reply, /clear the conversation; /exit or Ctrl-D leaves.\n";
  v1::GenerateRequest conversation = opening;
  for (std::string turn; ReadTurn(interactive, turn) && turn != "/exit";) {
    if (turn == "/clear") {
      conversation = opening;
    } else if (const absl::Status status = TakeTurn(*connection.client, turn, options.stats, conversation);
               !status.ok()) {
      if (!interactive) return status;
      std::cerr << "mekong: " << status.message() << "\n";
    }
  }
  return absl::OkStatus();
}

}  // namespace

Command DefineGenerate(CLI::App& app) {
  struct Options : TalkOptions {
    std::string prompt;
    std::vector<MediaFile> files;
    bool raw = false;
  };
  const auto options = std::make_shared<Options>();
  app.add_option("PROMPT", options->prompt, "Sent as one user message; - reads standard input")->required();
  for (const bool video : {false, true}) {
    app.add_option_function<std::string>(
           video ? "--video" : "--image",
           [=](const std::string& path) { options->files.push_back({path, video}); },
           "Goes before PROMPT; may be repeated")
        ->type_name("FILE")
        ->trigger_on_parse();
  }
  AddTalkFlags(app, *options);
  app.add_flag("--raw", options->raw, "Continue PROMPT as it is, without the chat template")
      ->excludes("--system", "--think", "--image", "--video");
  return [options] { return Generate(*options, options->prompt, options->files, options->raw); };
}

Command DefineChat(CLI::App& app) {
  const auto options = std::make_shared<TalkOptions>();
  AddTalkFlags(app, *options);
  return [options] { return Chat(*options); };
}

}  // namespace mekong::cli
