// HTTP/1.1 with streamed responses, on one thread. It knows nothing of what it serves.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace mekong::coordinator {

struct HttpRequest {
  std::string method;
  std::string path;  // without the query
  std::string authorization;
  std::string host;
  std::string origin;
  std::string body;
};

// A response, or its next part. The status and the type are those of the first part.
struct HttpPart {
  int status = 200;
  std::string_view content_type = "application/json";
  std::string body;
  bool last = true;
};

// A response in the making. It is destroyed after its last part, or when the client has gone.
class HttpExchange {
 public:
  virtual ~HttpExchange() = default;
  // Called at first, after each wake, and whenever a part has been written.
  virtual std::optional<HttpPart> Poll() = 0;
};

// Called on the server's thread, which every connection shares: no call may block.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // Sees a request before its body is read. May answer it, or else Open follows.
  virtual std::optional<HttpPart> Screen(const HttpRequest& request) = 0;
  // Any thread may call `wake` while the exchange lives.
  virtual std::unique_ptr<HttpExchange> Open(HttpRequest request, std::function<void()> wake) = 0;
  virtual HttpPart Error(int status, std::string_view message) = 0;
};

struct HttpServerOptions {
  std::string host = "127.0.0.1";
  int port = 0;
  std::string tls_certificate_chain;  // PEM; empty is no TLS
  std::string tls_private_key;

  int max_connections = 16384;  // and at most half the limit on open files
  size_t max_header_bytes = 64 << 10;
  size_t max_body_bytes = 32 << 20;
  size_t max_buffered_bytes = 512 << 20;  // of all bodies that are still arriving
  // For the header. The body gets as long again, and a second for each min_bytes_per_second that arrive.
  absl::Duration read_timeout = absl::Seconds(10);
  size_t min_bytes_per_second = 16 << 10;
  // Between requests, and for a client that takes no more of a response. Longer than load balancers' 60 s.
  absl::Duration idle_timeout = absl::Seconds(120);
};

class HttpServer {
 public:
  // `handler` must outlive it.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Listen(const HttpServerOptions& options,
                                                            HttpHandler& handler);
  // Cuts the connections that are still open.
  virtual ~HttpServer() = default;

  virtual int port() const = 0;
  // Blocks until no response is under way, or the deadline.
  virtual void AwaitIdle(absl::Time deadline) = 0;
};

}  // namespace mekong::coordinator
