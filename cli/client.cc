#include "cli/client.h"

#include <grpcpp/grpcpp.h>

#include <chrono>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/inference.grpc.pb.h"

namespace mekong::cli {
namespace {

constexpr std::chrono::seconds kConnectTimeout(10);

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

// Deletes itself once it has ended.
class Stream : public grpc::ClientReadReactor<v1::GenerateResponse> {
 public:
  Stream(std::shared_ptr<grpc::ClientContext> context, v1::GenerateRequest request,
         Client::OnResponse on_response, Client::OnEnd on_end)
      : context_(std::move(context)),
        request_(std::move(request)),
        on_response_(std::move(on_response)),
        on_end_(std::move(on_end)) {}

  void Start(v1::Inference::Stub& stub) {
    stub.async()->Generate(context_.get(), &request_, this);
    StartRead(&response_);
    StartCall();
  }

  void OnReadDone(bool ok) override {
    if (!ok) return;
    on_response_(response_);
    StartRead(&response_);
  }

  void OnDone(const grpc::Status& status) override {
    const Client::OnEnd on_end = std::move(on_end_);
    const absl::Status result = FromGrpc(status);
    delete this;
    on_end(result);
  }

 private:
  std::shared_ptr<grpc::ClientContext> context_;
  v1::GenerateRequest request_;
  v1::GenerateResponse response_;
  Client::OnResponse on_response_;
  Client::OnEnd on_end_;
};

class GrpcClient : public Client {
 public:
  GrpcClient(const std::shared_ptr<grpc::Channel>& channel, std::string api_key)
      : stub_(channel), api_key_(std::move(api_key)) {}

  absl::Status FetchModel() {
    const auto context = NewContext();
    context->set_deadline(std::chrono::system_clock::now() + kConnectTimeout);
    return FromGrpc(stub_.GetModelInfo(context.get(), {}, &model_));
  }

  const v1::ModelInfo& model() const override { return model_; }

  absl::StatusOr<v1::TokenizeResponse> Tokenize(const v1::TokenizeRequest& request) override {
    v1::TokenizeResponse response;
    ABSL_RETURN_IF_ERROR(FromGrpc(stub_.Tokenize(NewContext().get(), request, &response)));
    return response;
  }

  std::function<void()> StartGenerate(v1::GenerateRequest request, OnResponse on_response,
                                      OnEnd on_end) override {
    const auto context = NewContext();
    (new Stream(context, std::move(request), std::move(on_response), std::move(on_end)))->Start(stub_);
    return [weak = std::weak_ptr(context)] {
      if (const auto open = weak.lock()) open->TryCancel();
    };
  }

 private:
  std::shared_ptr<grpc::ClientContext> NewContext() const {
    auto context = std::make_shared<grpc::ClientContext>();
    if (!api_key_.empty()) context->AddMetadata("authorization", absl::StrCat("Bearer ", api_key_));
    return context;
  }

  v1::Inference::Stub stub_;
  std::string api_key_;
  v1::ModelInfo model_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Client>> Client::Connect(const ClientOptions& options) {
  const auto credentials = options.tls ? grpc::SslCredentials({.pem_root_certs = options.tls_authority})
                                       : grpc::InsecureChannelCredentials();
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // A proxy that is set for the hub's sake must not see the prompts.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  auto client = std::make_unique<GrpcClient>(
      grpc::CreateCustomChannel(options.address, credentials, arguments), options.api_key);
  if (const absl::Status status = client->FetchModel(); !status.ok()) {
    return absl::Status(status.code(),
                        absl::StrCat("cannot use the server at ", options.address, ": ", status.message()));
  }
  return client;
}

}  // namespace mekong::cli
