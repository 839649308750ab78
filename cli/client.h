// A client of mekong.v1.Inference.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "proto/inference.pb.h"

namespace mekong::cli {

struct ClientOptions {
  std::string address;  // HOST:PORT
  std::string api_key;  // empty is none
  bool tls = false;
  std::string tls_authority;  // PEM text; empty trusts the system's
};

// Thread-safe.
class Client {
 public:
  using OnResponse = std::function<void(const v1::GenerateResponse&)>;
  using OnEnd = std::function<void(const absl::Status&)>;

  // Fails if no server that is ready answers.
  static absl::StatusOr<std::unique_ptr<Client>> Connect(const ClientOptions& options);
  // Every stream must have ended.
  virtual ~Client() = default;

  virtual const v1::ModelInfo& model() const = 0;
  virtual absl::StatusOr<v1::TokenizeResponse> Tokenize(const v1::TokenizeRequest& request) = 0;

  // Returns at once, with a function that cancels the stream at any time. The callbacks run on gRPC's
  // threads, one at a time for each stream, and `on_end` last.
  virtual std::function<void()> StartGenerate(v1::GenerateRequest request, OnResponse on_response,
                                              OnEnd on_end) = 0;
};

}  // namespace mekong::cli
