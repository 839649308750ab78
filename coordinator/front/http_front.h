// OpenAI's HTTP API, with health checks and metrics: who may ask for what, and where it goes.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "coordinator/front/front.h"
#include "coordinator/front/http_server.h"

namespace mekong::coordinator {

// Thread-safe.
class HttpFront : private HttpHandler {
 public:
  // `path` must outlive it.
  static absl::StatusOr<std::unique_ptr<HttpFront>> Listen(const FrontOptions& options, RequestPath& path);

  std::string address() const;
  void SetReady(bool ready) { ready_ = ready; }
  void AwaitIdle(absl::Time deadline) { server_->AwaitIdle(deadline); }

 private:
  HttpFront(const FrontOptions& options, RequestPath& path);

  std::optional<HttpPart> Screen(const HttpRequest& request) override;
  std::unique_ptr<HttpExchange> Open(HttpRequest request, std::function<void()> wake) override;
  HttpPart Error(int status, std::string_view message) override;

  std::optional<HttpPart> RefuseWebPages(const HttpRequest& request) const;
  std::optional<HttpPart> AnswerMonitoring(std::string_view path) const;
  HttpPart DescribeModels(std::string_view name) const;

  RequestPath& path_;
  Metrics* const metrics_;
  const std::string host_;
  const absl::Time started_ = absl::Now();
  std::atomic<bool> ready_ = false;
  std::unique_ptr<HttpServer> server_;
};

}  // namespace mekong::coordinator
