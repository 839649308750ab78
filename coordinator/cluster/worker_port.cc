#include "coordinator/cluster/worker_port.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "process/host_port.h"
#include "process/ticker.h"
#include "proto/cluster.grpc.pb.h"
#include "proto/cluster_protocol.h"
#include "proto/duplex.h"

namespace mekong::coordinator {
namespace {

using wire::CoordinatorMessage;
using wire::WorkerMessage;
using Reactor = grpc::ServerBidiReactor<WorkerMessage, CoordinatorMessage>;

std::shared_ptr<grpc::ServerCredentials> Credentials(const process::TlsPems& tls) {
  if (tls.certificate.empty()) return grpc::InsecureServerCredentials();
  // A missing certificate is refused after the handshake, where the worker can be told why.
  grpc::SslServerCredentialsOptions options(tls.authority.empty()
                                                ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                                : GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = tls.authority;
  options.pem_key_cert_pairs.push_back({tls.key, tls.certificate});
  return grpc::SslServerCredentials(options);
}

// Owns itself until gRPC is done with it.
class Call final : public wire::Duplex<Reactor, WorkerMessage, CoordinatorMessage>, public WorkerConnection {
 public:
  Call(grpc::CallbackServerContext& context, Membership& membership)
      : context_(context), membership_(membership) {}

  void Accept(bool local) {
    membership_.Add(*this, local);
    BeginReading();
  }

  void Send(std::shared_ptr<const CoordinatorMessage> message) override { Write(std::move(message)); }

  void Close(const absl::Status& status) override {
    {
      absl::MutexLock lock(status_mutex_);
      status_ = grpc::Status(static_cast<grpc::StatusCode>(status.code()), std::string(status.message()));
    }
    // A peer that is gone would never take what is queued.
    if (absl::IsUnavailable(status)) context_.TryCancel();
    End();
  }

 private:
  void OnMessage(WorkerMessage message) override { membership_.Receive(*this, std::move(message)); }

  void OnQuiet() override {
    status_mutex_.lock();
    grpc::Status status = status_;
    status_mutex_.unlock();
    Finish(std::move(status));
  }

  void OnDone() override {
    membership_.Remove(*this);
    delete this;
  }

  grpc::CallbackServerContext& context_;
  Membership& membership_;
  absl::Mutex status_mutex_;
  grpc::Status status_;
};

class GrpcWorkerPort final : public WorkerPort, private wire::Cluster::CallbackService {
 public:
  GrpcWorkerPort(std::optional<WorkerPortOptions> outside, Membership& membership)
      : outside_(std::move(outside)), membership_(membership) {}

  ~GrpcWorkerPort() override {
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
  }

  absl::Status Start() {
    grpc::ServerBuilder builder;
    builder.RegisterService(this);
    builder.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    if (outside_)
      builder.AddListeningPort(process::JoinHostPort(outside_->host, outside_->port),
                               Credentials(outside_->tls), &port_);
    builder.AddListeningPort(local_address_, grpc::InsecureServerCredentials());
    server_ = builder.BuildAndStart();
    if (!server_) {
      return absl::UnavailableError(
          absl::StrCat("cannot listen for workers on ",
                       outside_ ? process::JoinHostPort(outside_->host, outside_->port) : local_address_,
                       ": the port is in use, or the address is not this host's"));
    }
    ticker_.emplace(wire::kHeartbeatPeriod, [this] { membership_.Tick(); });
    return absl::OkStatus();
  }

  std::string address() const override {
    return outside_ ? process::JoinHostPort(outside_->host, port_) : "";
  }
  std::string local_address() const override { return local_address_; }
  std::string local_token() const override { return local_token_; }

 private:
  Reactor* Join(grpc::CallbackServerContext* context) override {
    const auto entry = context->client_metadata().find(wire::kTokenMetadata);
    const std::string_view token = entry == context->client_metadata().end()
                                       ? std::string_view()
                                       : std::string_view(entry->second.data(), entry->second.size());
    const bool local = process::SameSecret(token, local_token_);
    const std::string_view objection = local ? "" : Objection(*context, token);
    auto* call = new Call(*context, membership_);
    if (objection.empty()) {
      call->Accept(local);
    } else {
      LOG_EVERY_N_SEC(WARNING, 1) << "refused a worker at " << context->peer() << ": " << objection;
      call->Close(absl::UnauthenticatedError(objection));
    }
    return call;
  }

  std::string_view Objection(const grpc::CallbackServerContext& context, std::string_view token) const {
    if (!outside_) return "this server starts all of its workers itself";
    if (!outside_->tls.authority.empty() &&
        context.auth_context()->FindPropertyValues("x509_pem_cert").empty()) {
      return "it has no certificate (--cluster-tls-cert), and the coordinator requires mutual TLS";
    }
    if (!outside_->token.empty() && !process::SameSecret(token, outside_->token)) {
      return "its cluster token (MEKONG_CLUSTER_TOKEN) is missing or wrong";
    }
    return "";
  }

  const std::optional<WorkerPortOptions> outside_;
  Membership& membership_;
  const std::string local_address_ =
      absl::StrCat("unix-abstract:mekong-", process::RandomSecret().substr(0, 16));
  const std::string local_token_ = process::RandomSecret();
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
  std::optional<process::Ticker> ticker_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<WorkerPort>> WorkerPort::Listen(
    const std::optional<WorkerPortOptions>& outside, Membership& membership) {
  auto port = std::make_unique<GrpcWorkerPort>(outside, membership);
  ABSL_RETURN_IF_ERROR(port->Start());
  return port;
}

absl::StatusOr<WorkerPortOptions> Secured(WorkerPortOptions options) {
  if (!options.token.empty() || !options.tls.authority.empty()) return options;
  const absl::StatusOr<std::string> secret =
      process::IsLoopback(options.host)
          ? process::UserSecret()
          : absl::FailedPreconditionError(absl::StrCat("other hosts can reach ", options.host));
  if (!secret.ok()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the worker port needs MEKONG_CLUSTER_TOKEN or mutual TLS (--cluster-tls-ca), since whoever "
        "joins sees every prompt: ",
        secret.status().message()));
  }
  options.token = *secret;
  return options;
}

}  // namespace mekong::coordinator
