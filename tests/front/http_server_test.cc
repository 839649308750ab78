#include "coordinator/front/http_server.h"

#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace mekong::coordinator {
namespace {

using ::testing::ContainsRegex;
using ::testing::EndsWith;
using ::testing::StartsWith;

// /echo answers with the body, /parts with it twice in two parts, and /flood without end.
class Handler : public HttpHandler {
 public:
  std::optional<HttpPart> Screen(const HttpRequest&) override { return std::nullopt; }
  std::unique_ptr<HttpExchange> Open(HttpRequest request, std::function<void()>) override {
    return std::make_unique<Exchange>(std::move(request), ended);
  }
  HttpPart Error(int status, std::string_view message) override {
    return {.status = status, .body = std::string(message)};
  }

  std::atomic<int> ended = 0;

 private:
  class Exchange : public HttpExchange {
   public:
    Exchange(HttpRequest request, std::atomic<int>& ended) : request_(std::move(request)), ended_(ended) {}
    ~Exchange() override { ++ended_; }

    std::optional<HttpPart> Poll() override {
      if (request_.path == "/flood") return HttpPart{.body = std::string(1 << 16, 'x'), .last = false};
      return HttpPart{.body = request_.body, .last = request_.path == "/echo" || ++parts_ == 2};
    }

   private:
    HttpRequest request_;
    std::atomic<int>& ended_;
    int parts_ = 0;
  };
};

class Socket {
 public:
  explicit Socket(int port) {
    const sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(descriptor_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)), 0);
  }
  ~Socket() { close(descriptor_); }

  void Send(std::string_view bytes) const { send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL); }
  bool Readable(int milliseconds) const {
    pollfd entry = {descriptor_, POLLIN};
    return poll(&entry, 1, milliseconds) == 1;
  }
  // Empty once the server has closed.
  std::string ReadSome() const {
    char bytes[4096];
    EXPECT_TRUE(Readable(20'000));
    return {bytes, bytes + std::max<ssize_t>(0, recv(descriptor_, bytes, sizeof(bytes), MSG_DONTWAIT))};
  }
  std::string ReadAll() const {
    std::string all;
    for (std::string some; !(some = ReadSome()).empty();) all += some;
    return all;
  }

 private:
  int descriptor_ = socket(AF_INET, SOCK_STREAM, 0);
};

class HttpServerTest : public testing::Test {
 protected:
  int Start(const HttpServerOptions& options = {}) {
    server_ = *HttpServer::Listen(options, handler_);
    return server_->port();
  }

  static std::string Ask(int port, std::string_view request) {
    const Socket socket(port);
    socket.Send(request);
    return socket.ReadAll();
  }

  Handler handler_;
  std::unique_ptr<HttpServer> server_;
};

TEST_F(HttpServerTest, AnswersPipelinedRequestsInOrder) {
  EXPECT_THAT(
      Ask(Start(),
          "POST /echo HTTP/1.1\r\nContent-Length: 3\r\n\r\none"
          "POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nt\r\n2\r\nwo\r\n0\r\n\r\n"
          "POST /parts HTTP/1.1\r\nConnection: close\r\nContent-Length: 1\r\n\r\nx"),
      ContainsRegex("3\r\n\r\noneHTTP.*\r\n\r\ntwoHTTP.*chunked\r\n\r\n1\r\nx\r\n1\r\nx\r\n0\r\n\r\n$"));
}

TEST_F(HttpServerTest, StreamsWithoutChunksToHttp10) {
  EXPECT_THAT(Ask(Start(), "POST /parts HTTP/1.0\r\nContent-Length: 2\r\n\r\nab"), EndsWith("\r\n\r\nabab"));
}

TEST_F(HttpServerTest, InvitesABodyThatWaits) {
  const Socket socket(Start());
  socket.Send(
      "POST /echo HTTP/1.1\r\nExpect: 100-continue\r\nConnection: close\r\nContent-Length: 2\r\n\r\n");
  EXPECT_EQ(socket.ReadSome(), "HTTP/1.1 100 Continue\r\n\r\n");
  socket.Send("ab");
  EXPECT_THAT(socket.ReadAll(), EndsWith("\r\n\r\nab"));
}

TEST_F(HttpServerTest, RefusesWhatIsMalformedOrTooLarge) {
  const int port = Start({.max_header_bytes = 1000, .max_body_bytes = 5000, .max_buffered_bytes = 4000});
  const std::string post = "POST /echo HTTP/1.1\r\nConnection: close\r\nContent-Length: ";
  EXPECT_THAT(Ask(port, "\x16\x03\x01 hello\r\n\r\n"), StartsWith("HTTP/1.1 400"));
  EXPECT_THAT(Ask(port, post + "1\r\nContent-Length: 2\r\n\r\nab"), StartsWith("HTTP/1.1 400"));
  EXPECT_THAT(Ask(port, "GET /" + std::string(9000, 'x')), StartsWith("HTTP/1.1 431"));
  EXPECT_THAT(Ask(port, post + "5001\r\n\r\n"), StartsWith("HTTP/1.1 413"));
  EXPECT_THAT(Ask(port, post + "5000\r\n\r\n" + std::string(4001, 'x')), StartsWith("HTTP/1.1 429"));
  EXPECT_THAT(Ask(port, post + "4000\r\n\r\n" + std::string(4000, 'x')), StartsWith("HTTP/1.1 200"));
}

TEST_F(HttpServerTest, ATricklingClientGets408AndASilentOneIsClosed) {
  const int port = Start({.read_timeout = absl::Milliseconds(200)});
  for (const char* start :
       {"GET /echo HTTP/1.1\r\nX: ", "POST /echo HTTP/1.1\r\nContent-Length: 9999\r\n\r\n"}) {
    const Socket socket(port);
    socket.Send(start);
    for (int bytes = 0; bytes < 500 && !socket.Readable(20); ++bytes) socket.Send("x");
    ASSERT_TRUE(socket.Readable(0));
    EXPECT_THAT(socket.ReadAll(), StartsWith("HTTP/1.1 408"));
  }
  EXPECT_EQ(Ask(port, ""), "");
}

TEST_F(HttpServerTest, ASteadyBodyMayTakeLongerThanTheTimeout) {
  const Socket socket(Start({.read_timeout = absl::Milliseconds(300), .min_bytes_per_second = 1}));
  socket.Send("POST /echo HTTP/1.1\r\nConnection: close\r\nContent-Length: 6\r\n\r\nstead");
  EXPECT_FALSE(socket.Readable(600));
  socket.Send("y");
  EXPECT_THAT(socket.ReadAll(), EndsWith("steady"));
}

TEST_F(HttpServerTest, AClientThatTakesNothingIsDropped) {
  const Socket socket(Start({.idle_timeout = absl::Milliseconds(200)}));
  socket.Send("GET /flood HTTP/1.1\r\n\r\n");
  ASSERT_TRUE(socket.Readable(20'000));
  server_->AwaitIdle(absl::Now() + absl::Seconds(20));
  EXPECT_EQ(handler_.ended, 1);
}

TEST_F(HttpServerTest, AtTheLimitANewConnectionReplacesOneThatIsNotBeingAnswered) {
  const int port = Start({.max_connections = 2});
  const Socket busy(port), slow(port);
  busy.Send("GET /flood HTTP/1.1\r\n\r\n");
  ASSERT_TRUE(busy.Readable(20'000));
  const Socket newcomer(port);
  newcomer.Send("GET /flood HTTP/1.1\r\n\r\n");
  EXPECT_THAT(newcomer.ReadSome(), StartsWith("HTTP/1.1 200"));
  EXPECT_EQ(slow.ReadAll(), "");
  EXPECT_EQ(Ask(port, "GET /echo HTTP/1.1\r\n\r\n"), "");
  EXPECT_EQ(handler_.ended, 0);
}

}  // namespace
}  // namespace mekong::coordinator
