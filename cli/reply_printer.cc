#include "cli/reply_printer.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"

namespace mekong::cli {
namespace {

// A model can be led to write escape sequences, which a terminal would obey.
std::string WithoutControls(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\xC2' && i + 1 < text.size() && static_cast<uint8_t>(text[i + 1]) < 0xA0) {
      ++i;
    } else if (!absl::ascii_iscntrl(text[i]) || text[i] == '\n' || text[i] == '\t') {
      plain += text[i];
    }
  }
  return plain;
}

// Standard error is dimmed.
void Print(std::FILE* file, std::string_view text) {
  if (text.empty()) return;
  if (isatty(fileno(file))) {
    absl::FPrintF(file, "%s%s\33[0m", file == stderr ? "\33[2m" : "", WithoutControls(text));
  } else {
    absl::FPrintF(file, "%s", text);
  }
  std::fflush(file);
}

std::atomic<bool> interrupted = false;

absl::Status Generate(Client& client, const v1::GenerateRequest& request, Client::OnResponse on_response) {
  interrupted = false;
  const auto handler = std::signal(SIGINT, [](int) { interrupted = true; });
  absl::Status result;
  absl::Notification ended;
  const auto cancel = client.StartGenerate(request, std::move(on_response), [&](const absl::Status& status) {
    result = status;
    ended.Notify();
  });
  while (!ended.WaitForNotificationWithTimeout(absl::Milliseconds(50))) {
    if (interrupted) cancel();
  }
  std::signal(SIGINT, handler);
  return interrupted ? absl::CancelledError("interrupted") : result;
}

}  // namespace

absl::StatusOr<v1::Message> PrintReply(Client& client, const v1::GenerateRequest& request, bool stats) {
  v1::Message reply;
  reply.set_role("assistant");
  v1::GenerateResponse last;
  const absl::Time start = absl::Now();
  absl::Time first = absl::InfiniteFuture();
  int first_tokens = 0;
  const absl::Status status = Generate(client, request, [&](const v1::GenerateResponse& message) {
    if (first == absl::InfiniteFuture()) {
      first = absl::Now();
      first_tokens = message.token_ids_size();
    }
    Print(stderr, message.reasoning());
    *reply.mutable_reasoning() += message.reasoning();
    if (!message.text().empty() && reply.content().empty() && !reply.reasoning().empty())
      Print(stderr, "\n\n");
    Print(stdout, message.text());
    *reply.mutable_content() += message.text();
    last = message;
  });
  const double seconds = absl::ToDoubleSeconds(absl::Now() - first);
  if (status.ok() || !reply.content().empty()) Print(stdout, "\n");
  ABSL_RETURN_IF_ERROR(status);
  if (std::ferror(stdout)) return absl::DataLossError("cannot write to standard output");

  if (last.finish_reason() == "length" && !request.sampling().has_max_tokens()) {
    Print(stderr, "[cut short: the context is full]\n");
  }
  if (stats) {
    const v1::Usage& usage = last.usage();
    Print(stderr, absl::StrFormat(
                      "[%d prompt tokens (%d cached) in %.0f ms; %d reply tokens at %.1f a second]\n",
                      usage.prompt_tokens(), usage.cached_tokens(), absl::ToDoubleMilliseconds(first - start),
                      usage.completion_tokens(), (usage.completion_tokens() - first_tokens) / seconds));
  }
  return reply;
}

}  // namespace mekong::cli
