#include "coordinator/front/grpc_front.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/support/server_interceptor.h>

#include <utility>

#include "absl/log/globals.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "coordinator/front/request_path.h"
#include "coordinator/text/utf8.h"
#include "process/host_port.h"
#include "proto/health.pb.h"
#include "proto/inference.grpc.pb.h"

namespace mekong::coordinator {
namespace {

constexpr size_t kMaxBufferedBytes = 1 << 30;
// Clients drop a status whose metadata passes 8 KB, and percent-encoding may triple it.
constexpr size_t kMaxErrorBytes = 2000;

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()),
          ToValidUtf8(status.message().substr(0, kMaxErrorBytes))};
}

// Writes a Reply to its stream, one message at a time. It owns itself until gRPC is done with it.
class GenerateCall : public grpc::ServerWriteReactor<v1::GenerateResponse> {
 public:
  static GenerateCall* Create() {
    auto call = std::make_shared<GenerateCall>();
    call->self_ = call;
    return call.get();
  }

  void Start(RequestPath& path, TaskQueue& writers, const v1::GenerateRequest& request, absl::Time deadline) {
    // A write can reach the socket before it returns, so it is not left to the engine's thread.
    const auto wake = [&writers, weak = std::weak_ptr(self_)] {
      writers.Post([weak] {
        if (const auto call = weak.lock()) call->Advance();
      });
    };
    absl::MutexLock lock(mutex_);
    reply_ = path.Generate(request, deadline, wake);
  }

  void OnWriteDone(bool ok) override {
    {
      absl::MutexLock lock(mutex_);
      busy_ = false;
      if (!ok) cancelled_ = true;
    }
    Advance();
  }

  void OnCancel() override {
    {
      absl::MutexLock lock(mutex_);
      if (reply_ == nullptr) return;
      cancelled_ = true;
      reply_->Cancel();
    }
    Advance();
  }

  void OnDone() override {
    if (reply_ != nullptr) reply_->Cancel();
    self_.reset();
  }

 private:
  void Advance() {
    absl::ReleasableMutexLock lock(mutex_);
    if (busy_) return;
    if (cancelled_) batch_ = {.end = absl::CancelledError()};
    if (next_ >= batch_.messages.size() && !batch_.end) {
      batch_ = reply_->Take();
      next_ = 0;
    }
    const bool has_message = next_ < batch_.messages.size();
    if (!has_message && !batch_.end) return;
    busy_ = true;
    lock.Release();
    if (has_message) {
      StartWrite(&batch_.messages[next_++]);
    } else {
      Finish(ToGrpc(*batch_.end));
    }
  }

  std::shared_ptr<GenerateCall> self_;
  absl::Mutex mutex_;
  std::shared_ptr<Reply> reply_;  // null if the call was refused
  bool cancelled_ = false;
  bool busy_ = false;  // writing or finished. Whoever sets it owns the batch
  Reply::Batch batch_;
  size_t next_ = 0;
};

class InferenceService : public v1::Inference::CallbackService {
 public:
  explicit InferenceService(RequestPath& path) : path_(path) {}

  grpc::ServerWriteReactor<v1::GenerateResponse>* Generate(grpc::CallbackServerContext* context,
                                                           const v1::GenerateRequest* request) override {
    GenerateCall* call = GenerateCall::Create();
    if (const absl::Status status = Admit(*context); !status.ok()) {
      call->Finish(ToGrpc(status));
      return call;
    }
    const bool endless = context->deadline() == std::chrono::system_clock::time_point::max();
    call->Start(path_, writers_, *request,
                endless ? absl::InfiniteFuture() : absl::FromChrono(context->deadline()));
    return call;
  }

  grpc::ServerUnaryReactor* Tokenize(grpc::CallbackServerContext* context, const v1::TokenizeRequest* request,
                                     v1::TokenizeResponse* response) override {
    return Answer(
        *context, *request, *response,
        [this, context, request] { return path_.Tokenize(*request, [&] { return context->IsCancelled(); }); },
        MediaWorkOf(request->chat()));
  }

  grpc::ServerUnaryReactor* Detokenize(grpc::CallbackServerContext* context,
                                       const v1::DetokenizeRequest* request,
                                       v1::DetokenizeResponse* response) override {
    return Answer(*context, *request, *response, [this, request] { return path_.Detokenize(*request); });
  }

  grpc::ServerUnaryReactor* GetModelInfo(grpc::CallbackServerContext* context,
                                         const v1::GetModelInfoRequest* request,
                                         v1::ModelInfo* response) override {
    return Answer(*context, *request, *response, [this] { return path_.info(); });
  }

 private:
  absl::Status Admit(const grpc::CallbackServerContext& context) const {
    const auto found = context.client_metadata().find("authorization");
    if (found == context.client_metadata().end()) return path_.Admit("");
    return path_.Admit({found->second.data(), found->second.size()});
  }

  template <typename Response, typename Compute>
  grpc::ServerUnaryReactor* Answer(grpc::CallbackServerContext& context,
                                   const google::protobuf::Message& request, Response& response,
                                   Compute compute, MediaWork media = MediaWork::kNone) {
    grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
    absl::Status status = Admit(context);
    if (status.ok()) {
      status = path_.Schedule(
          request.ByteSizeLong(),
          [&context, &response, reactor, compute] {
            absl::StatusOr<Response> result = absl::CancelledError();
            if (!context.IsCancelled()) result = compute();
            if (result.ok()) response = std::move(*result);
            reactor->Finish(ToGrpc(result.status()));
          },
          media);
    }
    if (!status.ok()) reactor->Finish(ToGrpc(status));
    return reactor;
  }

  RequestPath& path_;
  TaskQueue writers_{2};
};

// gRPC's health service starts out as SERVING. This holds calls back until it has been told otherwise.
class StartGate : public grpc::experimental::ServerInterceptorFactoryInterface {
 public:
  explicit StartGate(const absl::Notification& started) : started_(started) {}

  grpc::experimental::Interceptor* CreateServerInterceptor(grpc::experimental::ServerRpcInfo*) override {
    started_.WaitForNotification();
    return nullptr;
  }

 private:
  const absl::Notification& started_;
};

std::shared_ptr<grpc::ServerCredentials> Credentials(const FrontOptions& options) {
  if (options.tls_certificate_chain.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions tls;
  tls.pem_key_cert_pairs.push_back({options.tls_private_key, options.tls_certificate_chain});
  return grpc::SslServerCredentials(tls);
}

class Listener : public GrpcFront {
 public:
  explicit Listener(RequestPath& path) : service_(path) {}
  ~Listener() override {
    if (server_ != nullptr) Listener::Shutdown(absl::Now());
  }

  absl::Status Start(const FrontOptions& options) {
    grpc::EnableDefaultHealthCheckService(true);
    google::protobuf::LinkMessageReflection<grpc::health::v1::HealthCheckRequest>();
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    int port = 0;
    address_ = process::JoinHostPort(options.host, options.grpc_port);
    builder.AddListeningPort(address_, Credentials(options), &port);
    builder.RegisterService(&service_);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    // Notices a client that vanished without closing, and lets clients ping through a long prefill.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    builder.SetMaxReceiveMessageSize(kMaxBodyBytes);
    builder.SetResourceQuota(grpc::ResourceQuota().Resize(kMaxBufferedBytes));
    std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> interceptors;
    interceptors.push_back(std::make_unique<StartGate>(started_));
    builder.experimental().SetInterceptorCreators(std::move(interceptors));

    // gRPC would log a failure at length, besides the one line that is returned here.
    const absl::LogSeverityAtLeast level = absl::MinLogLevel();
    absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
    server_ = builder.BuildAndStart();
    absl::SetMinLogLevel(level);
    if (server_ == nullptr) {
      return absl::UnavailableError(absl::StrCat("cannot listen for gRPC on ", address_,
                                                 ": the port is in use, or the address is not this host's"));
    }
    address_ = process::JoinHostPort(options.host, port);
    Listener::SetReady(false);
    server_->GetHealthCheckService()->SetServingStatus("live", true);
    started_.Notify();
    return absl::OkStatus();
  }

  std::string address() const override { return address_; }

  void SetReady(bool ready) override {
    for (const char* service : {"", v1::Inference::service_full_name()}) {
      server_->GetHealthCheckService()->SetServingStatus(service, ready);
    }
  }

  void Shutdown(absl::Time deadline) override { server_->Shutdown(absl::ToChronoTime(deadline)); }

 private:
  InferenceService service_;
  absl::Notification started_;
  std::string address_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcFront>> GrpcFront::Listen(const FrontOptions& options, RequestPath& path) {
  auto listener = std::make_unique<Listener>(path);
  if (absl::Status status = listener->Start(options); !status.ok()) return status;
  return listener;
}

}  // namespace mekong::coordinator
