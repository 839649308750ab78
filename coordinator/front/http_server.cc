#include "coordinator/front/http_server.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <chrono>
#include <list>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "process/host_port.h"

namespace mekong::coordinator {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
// One handler type for all reads and writes, so that Asio's TLS machinery is compiled once.
using IoHandler = std::function<void(error_code, size_t)>;

constexpr absl::Duration kLinger = absl::Seconds(5);

class Connection;

// What the connections of a server have in common.
struct Shared {
  void CountResponse(int change) {
    absl::MutexLock lock(mutex);
    responses += change;
  }

  HttpServerOptions options;
  HttpHandler& handler;
  std::optional<asio::ssl::context> tls;
  std::list<Connection*> connections;  // the open ones, oldest first
  size_t buffered_bytes = 0;
  absl::Mutex mutex;
  int responses ABSL_GUARDED_BY(mutex) = 0;
};

// Kept alive by its pending operations. A read is always among them, so that a client's leaving is seen even
// while its request waits in a queue.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Shared& shared, asio::io_context& context, tcp::socket socket)
      : shared_(shared), context_(context), socket_(std::move(socket)), timer_(context) {
    place_ = shared_.connections.insert(shared_.connections.end(), this);
  }
  ~Connection() { Close(); }

  bool responding() const { return phase_ == Phase::kResponse; }

  void Start() {
    error_code ignored;
    std::ignore = socket_.set_option(tcp::no_delay(true), ignored);
    std::ignore = socket_.set_option(tcp::socket::keep_alive(true), ignored);
    SetTimeout(shared_.options.read_timeout);
    if (!shared_.tls) return Read();
    tls_.emplace(socket_, *shared_.tls);
    tls_->async_handshake(asio::ssl::stream_base::server, [self = shared_from_this()](error_code error) {
      error ? self->Close() : self->Read();
    });
  }

  void Close() {
    if (phase_ == Phase::kClosed) return;
    exchange_.reset();
    Enter(Phase::kClosed);
    shared_.connections.erase(place_);
    timer_.cancel();
    error_code ignored;
    std::ignore = socket_.close(ignored);
  }

 private:
  enum class Phase { kIdle, kHeader, kBody, kResponse, kLinger, kClosed };

  void Enter(Phase phase) {
    if (phase_ == Phase::kResponse) shared_.CountResponse(-1);
    if (phase == Phase::kResponse) shared_.CountResponse(1);
    shared_.buffered_bytes -= std::exchange(body_bytes_, 0);
    phase_ = phase;
  }

  void SetTimeout(absl::Duration timeout) {
    deadline_ = std::chrono::steady_clock::now() + absl::ToChronoNanoseconds(timeout);
    if (!timing_ || deadline_ < timer_.expiry()) Watch();
  }
  void ClearTimeout() { deadline_ = std::chrono::steady_clock::time_point::max(); }

  // The deadline moves at every write, so the timer only looks at it when it rings.
  void Watch() {
    timing_ = true;
    timer_.expires_at(deadline_);
    timer_.async_wait([self = shared_from_this()](error_code error) {
      if (error || self->phase_ == Phase::kClosed) return;
      if (std::chrono::steady_clock::now() < self->deadline_) return self->Watch();
      self->timing_ = false;
      if (self->phase_ != Phase::kHeader && self->phase_ != Phase::kBody) return self->Close();
      self->Refuse(408, "the request came too slowly");
    });
  }

  void Read() {
    IoHandler done = [self = shared_from_this()](error_code error, size_t size) {
      if (error || self->phase_ == Phase::kClosed) return self->Close();
      const bool unwanted = self->phase_ >= Phase::kResponse && !self->keep_alive_;
      if (!unwanted) self->input_.append(self->chunk_.data(), size);
      self->Parse();
      // Requests sent ahead of their turn are held, within reason.
      if (self->input_.size() > 2 * self->shared_.options.max_header_bytes) return self->Close();
      self->Read();
    };
    if (tls_) return tls_->async_read_some(asio::buffer(chunk_), std::move(done));
    socket_.async_read_some(asio::buffer(chunk_), std::move(done));
  }

  void Parse() {
    const HttpServerOptions& options = shared_.options;
    if (phase_ == Phase::kIdle && !input_.empty()) {
      Enter(Phase::kHeader);
      SetTimeout(options.read_timeout);
      parser_.emplace();
      parser_->header_limit(options.max_header_bytes);
      parser_->body_limit(options.max_body_bytes);
    }
    while ((phase_ == Phase::kHeader || phase_ == Phase::kBody) && !input_.empty()) {
      error_code error;
      input_.erase(0, parser_->put(asio::buffer(input_), error));
      if (error == http::error::need_more) return;
      if (error == http::error::header_limit) return Refuse(431, "the request's header is too large");
      if (error == http::error::body_limit) {
        return Refuse(413, absl::StrCat("the body is larger than ", options.max_body_bytes, " bytes"));
      }
      if (error) return Refuse(400, absl::StrCat("this is not an HTTP/1.1 request: ", error.message()));
      phase_ == Phase::kHeader ? OnHeader() : OnBody();
    }
  }

  void OnHeader() {
    const auto& header = parser_->get();
    const std::string_view target = header.target();
    request_ = {.method = header.method_string(),
                .path = std::string(target.substr(0, target.find('?'))),
                .authorization = header[http::field::authorization],
                .host = header[http::field::host],
                .origin = header[http::field::origin]};
    head_only_ = header.method() == http::verb::head;
    chunked_ = header.version() >= 11;
    keep_alive_ = chunked_ && header.keep_alive();
    if (std::optional<HttpPart> answer = shared_.handler.Screen(request_)) {
      keep_alive_ &= parser_->is_done();
      return Answer(*answer);
    }
    Enter(Phase::kBody);
    SetTimeout(shared_.options.read_timeout);
    if (absl::EqualsIgnoreCase(std::string_view(header[http::field::expect]), "100-continue")) {
      Send("HTTP/1.1 100 Continue\r\n\r\n");
    }
    OnBody();
  }

  void OnBody() {
    const HttpServerOptions& options = shared_.options;
    // Framing is not counted, or it could buy time without end.
    const size_t bytes = parser_->get().body().size() - body_bytes_;
    body_bytes_ += bytes;
    shared_.buffered_bytes += bytes;
    if (shared_.buffered_bytes > options.max_buffered_bytes) {
      return Refuse(429, "too many large requests are arriving at once; try again later");
    }
    deadline_ += absl::ToChronoNanoseconds(absl::Seconds(bytes) / options.min_bytes_per_second);
    if (!parser_->is_done()) return;

    request_.body = std::move(parser_->get().body());
    BeginResponse();
    exchange_ = shared_.handler.Open(std::move(request_), [this] { Wake(); });
    Poll();
  }

  // From any thread.
  void Wake() {
    if (woken_.exchange(true)) return;
    asio::post(context_, [weak = weak_from_this()] {
      if (const auto self = weak.lock()) {
        self->woken_ = false;
        self->Poll();
      }
    });
  }

  void Refuse(int status, std::string_view message) {
    keep_alive_ = head_only_ = false;
    input_.clear();
    Answer(shared_.handler.Error(status, message));
  }

  void Answer(const HttpPart& part) {
    BeginResponse();
    SendPart(part);
  }

  void BeginResponse() {
    Enter(Phase::kResponse);
    parser_.reset();
    ClearTimeout();
    header_sent_ = last_sent_ = false;
  }

  void Poll() {
    if (exchange_ == nullptr || !output_.empty()) return;
    if (const std::optional<HttpPart> part = exchange_->Poll()) SendPart(*part);
  }

  std::string Header(const HttpPart& part) const {
    const std::string_view reason = http::obsolete_reason(http::int_to_status(part.status));
    std::string header =
        absl::StrCat("HTTP/1.1 ", part.status, " ", reason, "\r\n", "Content-Type: ", part.content_type,
                     "\r\n", "Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n");
    if (!keep_alive_) header += "Connection: close\r\n";
    if (part.status == 401) header += "WWW-Authenticate: Bearer\r\n";
    if (part.last) return absl::StrCat(header, "Content-Length: ", part.body.size(), "\r\n\r\n");
    // The first of these keeps nginx from holding events back.
    return absl::StrCat(header, "X-Accel-Buffering: no\r\n", chunked_ ? "Transfer-Encoding: chunked\r\n" : "",
                        "\r\n");
  }

  void SendPart(const HttpPart& part) {
    const bool first = !std::exchange(header_sent_, true);
    std::string bytes = first ? Header(part) : "";
    if (chunked_ && !(first && part.last)) {
      if (!part.body.empty()) absl::StrAppend(&bytes, absl::Hex(part.body.size()), "\r\n", part.body, "\r\n");
      if (part.last) bytes += "0\r\n\r\n";
    } else if (!head_only_) {
      bytes += part.body;
    }
    last_sent_ = part.last;
    if (part.last) exchange_.reset();
    Send(std::move(bytes));
  }

  void Send(std::string bytes) {
    if (!output_.empty()) {
      queued_ += bytes;
      return;
    }
    output_ = std::move(bytes);
    Write(0);
  }

  void Write(size_t written) {
    if (phase_ == Phase::kResponse) SetTimeout(shared_.options.idle_timeout);
    IoHandler done = [self = shared_from_this(), written](error_code error, size_t size) {
      if (error || self->phase_ == Phase::kClosed) return self->Close();
      if (written + size < self->output_.size()) return self->Write(written + size);
      self->output_ = std::exchange(self->queued_, {});
      self->output_.empty() ? self->OnWritten() : self->Write(0);
    };
    const asio::const_buffer rest = asio::buffer(std::as_const(output_)) + written;
    if (tls_) return tls_->async_write_some(rest, std::move(done));
    socket_.async_write_some(rest, std::move(done));
  }

  void OnWritten() {
    output_.shrink_to_fit();
    if (phase_ != Phase::kResponse) return;
    ClearTimeout();
    if (!last_sent_) return Poll();
    if (keep_alive_) {
      Enter(Phase::kIdle);
      SetTimeout(shared_.options.idle_timeout);
      return Parse();
    }
    // Closing with unread input would reset the connection, and the client might never see the answer.
    Enter(Phase::kLinger);
    SetTimeout(kLinger);
    input_.clear();
    error_code ignored;
    std::ignore = socket_.shutdown(tcp::socket::shutdown_send, ignored);
  }

  Shared& shared_;
  std::list<Connection*>::iterator place_;
  asio::io_context& context_;
  tcp::socket socket_;
  std::optional<asio::ssl::stream<tcp::socket&>> tls_;
  Phase phase_ = Phase::kIdle;

  asio::steady_timer timer_;
  std::chrono::steady_clock::time_point deadline_;
  bool timing_ = false;

  std::array<char, 16 << 10> chunk_;
  std::string input_;
  std::optional<http::request_parser<http::string_body>> parser_;
  HttpRequest request_;
  size_t body_bytes_ = 0;  // this connection's part of Shared::buffered_bytes

  std::unique_ptr<HttpExchange> exchange_;
  std::atomic<bool> woken_ = false;
  bool keep_alive_ = false, chunked_ = true, head_only_ = false;
  bool header_sent_ = false, last_sent_ = false;
  std::string output_;  // being written
  std::string queued_;  // an answer that overtook "100 Continue"
};

// Each connection takes a file descriptor, and the usual soft limit is 1,024.
rlim_t RaiseFileLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

class Server : public HttpServer {
 public:
  Server(const HttpServerOptions& options, HttpHandler& handler) : shared_{options, handler} {
    shared_.options.max_connections = std::min<rlim_t>(options.max_connections, RaiseFileLimit() / 2);
  }
  ~Server() override {
    context_.stop();
    if (thread_.joinable()) thread_.join();
    // Ends the exchanges while their wakes still have a context to post to.
    while (!shared_.connections.empty()) shared_.connections.front()->Close();
  }

  // Throws boost::system::system_error, as does Start.
  void LoadCertificate() {
    asio::ssl::context& tls = shared_.tls.emplace(asio::ssl::context::tls_server);
    SSL_CTX_set_min_proto_version(tls.native_handle(), TLS1_2_VERSION);
    tls.use_certificate_chain(asio::buffer(shared_.options.tls_certificate_chain));
    tls.use_private_key(asio::buffer(shared_.options.tls_private_key), asio::ssl::context::pem);
  }

  void Start() {
    const auto found = tcp::resolver(context_).resolve(
        shared_.options.host, absl::StrCat(shared_.options.port), tcp::resolver::numeric_service);
    acceptor_ = tcp::acceptor(context_, found.begin()->endpoint());
    fcntl(acceptor_.native_handle(), F_SETFD, FD_CLOEXEC);
    port_ = acceptor_.local_endpoint().port();
    Accept();
    thread_ = std::thread([this] { context_.run(); });
  }

  int port() const override { return port_; }

  void AwaitIdle(absl::Time deadline) override {
    const auto idle = [this] { return shared_.responses == 0; };
    absl::MutexLock lock(shared_.mutex);
    shared_.mutex.AwaitWithDeadline(absl::Condition(&idle), deadline);
  }

 private:
  // Connections that sit idle or trickle must not shut out everyone else, health checks included.
  bool MakeRoom() {
    if (shared_.connections.size() < shared_.options.max_connections) return true;
    const auto victim = std::ranges::find_if_not(shared_.connections, &Connection::responding);
    if (victim == shared_.connections.end()) return false;
    (*victim)->Close();
    return true;
  }

  void Accept() {
    acceptor_.async_accept([this](error_code error, tcp::socket socket) {
      if (error) {  // out of descriptors, most likely
        pause_.expires_after(std::chrono::milliseconds(100));
        return pause_.async_wait([this](error_code) { Accept(); });
      }
      if (MakeRoom()) {
        // A worker that is restarted later must not inherit the connection and keep it open.
        fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
        std::make_shared<Connection>(shared_, context_, std::move(socket))->Start();
      }
      Accept();
    });
  }

  Shared shared_;
  asio::io_context context_{1};
  tcp::acceptor acceptor_{context_};
  asio::steady_timer pause_{context_};
  int port_ = 0;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Listen(const HttpServerOptions& options,
                                                               HttpHandler& handler) {
  auto server = std::make_unique<Server>(options, handler);
  std::string attempt = "cannot use the TLS certificate and key";
  try {
    if (!options.tls_certificate_chain.empty()) server->LoadCertificate();
    attempt = absl::StrCat("cannot listen for HTTP on ", process::JoinHostPort(options.host, options.port));
    server->Start();
  } catch (const boost::system::system_error& error) {
    return absl::UnavailableError(absl::StrCat(attempt, ": ", error.code().message()));
  }
  return server;
}

}  // namespace mekong::coordinator
