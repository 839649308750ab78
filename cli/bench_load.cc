#include "cli/bench_load.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <memory>
#include <random>
#include <utility>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"

namespace mekong::cli {
namespace {

int Turns(const LoadOptions& options) { return options.load == Load::kMultiTurn ? options.turns : 1; }

int PrefixTokens(const LoadOptions& options) {
  return options.load == Load::kSharedPrefix || options.load == Load::kMultiTurn ? options.prefix_tokens : 0;
}

// Requests that follow one another; most loads have just one in each.
struct Conversation {
  std::mt19937_64 random;
  v1::GenerateRequest request;  // a reply's tokens are appended to its prompt as they come
  int turns_left;
  RequestTrace trace;
};

// One thread starts all requests. gRPC's threads only note times, and hand back what has ended.
class Driver {
 public:
  Driver(Client& client, const LoadOptions& options)
      : client_(client), options_(options), random_(options.seed) {
    common_.set_cache_salt(absl::StrCat("bench ", absl::Uniform<uint64_t>(absl::BitGen())));
    v1::Sampling& sampling = *common_.mutable_sampling();
    sampling.set_max_tokens(options.output_tokens);
    sampling.set_ignore_eos(options.load != Load::kChat);
    if (options.temperature) sampling.set_temperature(*options.temperature);
    AddRandomTokens(PrefixTokens(options), random_, common_);
  }

  LoadTrace Run() {
    const int limit = options_.concurrency.value_or(options_.rate ? std::numeric_limits<int>::max() : 1);
    double next_arrival = 0;
    while (started_ < options_.requests || open_ > 0) {
      const bool may_start = started_ < options_.requests && open_ < limit;
      if (may_start && Now() >= next_arrival) {
        StartConversation();
        if (options_.rate) next_arrival += std::exponential_distribution(*options_.rate)(random_);
      }
      const absl::Duration patience =
          may_start ? absl::Seconds(next_arrival - Now()) : absl::InfiniteDuration();
      for (const ConversationPtr& conversation : AwaitEnded(patience)) FinishTurn(conversation);
    }
    trace_.seconds = Now();
    return std::move(trace_);
  }

 private:
  using ConversationPtr = std::shared_ptr<Conversation>;

  double Now() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

  void AddRandomTokens(int count, std::mt19937_64& random, v1::GenerateRequest& request) const {
    const int ordinary_ids = client_.model().token_count() * 9 / 10;  // control tokens come last
    for (int i = 0; i < count; ++i) request.mutable_tokens()->add_ids(random() % ordinary_ids);
  }

  void StartConversation() {
    auto conversation = std::make_shared<Conversation>(std::mt19937_64(random_()), common_, Turns(options_));
    if (options_.load == Load::kChat) {
      v1::Message& message = *conversation->request.mutable_chat()->add_messages();
      message.set_role("user");
      message.set_content(options_.prompts[started_ % options_.prompts.size()]);
    }
    ++started_;
    ++open_;
    StartTurn(conversation);
  }

  void StartTurn(const ConversationPtr& conversation) {
    v1::GenerateRequest& request = conversation->request;
    if (options_.load != Load::kChat) AddRandomTokens(options_.input_tokens, conversation->random, request);
    request.mutable_sampling()->set_seed(conversation->random());
    conversation->trace = {.sent = Now()};
    client_.StartGenerate(
        request,
        [this, conversation](const v1::GenerateResponse& response) { Record(response, *conversation); },
        [this, conversation](const absl::Status& status) {
          conversation->trace.status = status;
          absl::MutexLock lock(mutex_);
          ended_.push_back(conversation);
        });
  }

  void Record(const v1::GenerateResponse& response, Conversation& conversation) const {
    RequestTrace& trace = conversation.trace;
    if (response.has_usage()) trace.usage = response.usage();
    if (response.token_ids().empty()) return;
    if (!trace.arrivals.empty()) trace.later_tokens += response.token_ids_size();
    trace.arrivals.push_back(Now());
    if (conversation.turns_left > 1)
      conversation.request.mutable_tokens()->mutable_ids()->MergeFrom(response.token_ids());
  }

  std::vector<ConversationPtr> AwaitEnded(absl::Duration patience) {
    absl::MutexLock lock(mutex_);
    const auto any_ended = [this] { return !ended_.empty(); };
    mutex_.AwaitWithTimeout(absl::Condition(&any_ended), patience);
    return std::exchange(ended_, {});
  }

  void FinishTurn(const ConversationPtr& conversation) {
    const bool ok = conversation->trace.status.ok();
    trace_.requests.push_back(std::move(conversation->trace));
    if (ok && --conversation->turns_left > 0) return StartTurn(conversation);
    --open_;
  }

  Client& client_;
  const LoadOptions& options_;
  std::mt19937_64 random_;
  v1::GenerateRequest common_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  int started_ = 0;
  int open_ = 0;
  LoadTrace trace_;

  absl::Mutex mutex_;
  std::vector<ConversationPtr> ended_;  // guarded
};

absl::Status CheckLength(const LoadOptions& options, int max_model_len) {
  if (options.load == Load::kChat) return absl::OkStatus();
  const int64_t length =
      PrefixTokens(options) + Turns(options) * (int64_t{options.input_tokens} + options.output_tokens);
  if (length <= max_model_len) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "this load's requests reach %d tokens, but the server takes at most %d", length, max_model_len));
}

}  // namespace

absl::StatusOr<LoadTrace> RunLoad(Client& client, const LoadOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckLength(options, client.model().max_model_len()));
  LoadOptions warmup = options;
  warmup.requests = options.warmup;
  warmup.turns = 1;
  warmup.output_tokens = std::min(options.output_tokens, 32);
  warmup.rate.reset();
  for (const RequestTrace& request : Driver(client, warmup).Run().requests)
    ABSL_RETURN_IF_ERROR(request.status);
  return Driver(client, options).Run();
}

}  // namespace mekong::cli
