#include "process/program.h"

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_entry.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace mekong::process {
namespace {

// Lines for people: whatever collects them adds the time. A failed CHECK keeps Abseil's full report.
class PlainLog : public absl::LogSink {
 public:
  explicit PlainLog(std::string program) : program_(std::move(program)) {}

  void Send(const absl::LogEntry& entry) override {
    if (entry.log_severity() == absl::LogSeverity::kFatal) return;
    // gRPC logs what it also returns, and we report that in our own words.
    if (absl::StrContains(entry.source_filename(), "src/core/") && !std::getenv("GRPC_VERBOSITY")) return;
    std::cerr << absl::StrCat(program_, ": ", entry.text_message_with_newline());
  }

 private:
  std::string program_;
};

// gRPC's threads outlive its servers and channels, and would race with the libraries' exit handlers.
[[noreturn]] void Exit(int code) {
  std::cout.flush();
  std::fflush(stdout);
  std::quick_exit(code);
}

}  // namespace

void Main(CLI::App& app, int argc, char** argv, absl::FunctionRef<absl::Status()> run) {
  app.set_version_flag("--version", MEKONG_VERSION);
  app.failure_message([](const CLI::App* program, const CLI::Error& error) {
    return absl::StrCat(program->get_name(), ": ", error.what(), " (see --help)\n");
  });
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    Exit(app.exit(error));
  }

  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverity::kFatal);
  absl::AddLogSink(new PlainLog(app.get_name()));

  const absl::Status status = run();
  if (!status.ok()) std::cerr << absl::StrCat(app.get_name(), ": ", status.message(), "\n");
  Exit(status.ok() ? 0 : 1);
}

void AddTlsFlags(CLI::App& app, const std::string& prefix, const std::string& use, TlsFiles& files) {
  CLI::Option* certificate = app.add_option(prefix + "-cert", files.certificate, "PEM certificate " + use);
  CLI::Option* key = app.add_option(prefix + "-key", files.key, "Its private key");
  certificate->type_name("FILE")->needs(key);
  key->type_name("FILE")->needs(certificate);
}

}  // namespace mekong::process
