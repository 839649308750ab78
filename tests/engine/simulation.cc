#include "tests/engine/simulation.h"

#include <algorithm>
#include <random>
#include <utility>

#include "absl/log/check.h"

namespace mekong::coordinator {

Tokens Text(int seed, int length) {
  std::mt19937 random(seed);
  Tokens tokens(length);
  for (int32_t& token : tokens) token = random() % kFakeVocabulary;
  return tokens;
}

Tokens operator+(Tokens a, const Tokens& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

EngineRequest Ask(Tokens prompt, int max_tokens, uint64_t seed) {
  EngineRequest request = {.prompt = std::move(prompt), .max_tokens = max_tokens};
  request.sampling.set_seed(seed);
  return request;
}

void AddMedium(EngineRequest& request, int position, int tokens, char level, int bytes) {
  PromptMedium& medium = request.media.emplace_back();
  medium.pixels.assign(bytes, level);
  medium.layout.set_position(position);
  medium.layout.set_rows(1);
  medium.layout.set_columns(tokens);
  medium.layout.set_key(std::string{level, static_cast<char>(tokens), static_cast<char>(tokens >> 8)});
}

EngineOptions FakeOptions(int slots, int pages_per_state) {
  EngineOptions options = {
      .limits = DefaultLimits({.max_model_len = 32768, .token_count = kFakeVocabulary, .slots = slots}),
      .pages_per_state = pages_per_state};
  options.vision.set_depth(4);
  options.vision.set_width(768);
  options.vision.set_ffn_width(3072);
  options.vision.set_max_tokens(4096);
  return options;
}

wire::PoolSize Pool(int device_pages, int host_pages) {
  wire::PoolSize pool;
  pool.set_device_pages(device_pages);
  pool.set_host_pages(host_pages);
  return pool;
}

Stream::Stream(EngineRequest request, bool recurrent)
    : request(std::move(request)),
      recurrent(recurrent),
      replies(this->request.choices),
      finishes(this->request.choices) {}

void Stream::OnPromptLogprobs(std::vector<wire::TokenLogprob> logprobs) {
  CHECK(!std::exchange(has_prompt_logprobs, true));
  CHECK(std::ranges::equal(logprobs, std::span(request.prompt).subspan(1), {}, &wire::TokenLogprob::token));
}

void Stream::OnDelta(const ChoiceDelta& delta) {
  CHECK(!status && !finishes.at(delta.choice));
  CHECK_EQ(has_prompt_logprobs, request.sampling.has_prompt_logprobs());
  if (request.sampling.has_logprobs()) {
    CHECK(std::ranges::equal(delta.logprobs, delta.tokens, {}, &wire::TokenLogprob::token));
  }
  replies[delta.choice].insert(replies[delta.choice].end(), delta.tokens.begin(), delta.tokens.end());
  finishes[delta.choice] = delta.finish;
}

void Stream::OnEnd(const absl::Status& end_status, const Usage& end_usage) {
  CHECK(!std::exchange(status, end_status));
  usage = end_usage;
  int tokens = 0;
  for (const Tokens& reply : replies) tokens += reply.size();
  CHECK_EQ(usage.completion_tokens, tokens);
  CHECK_LT(usage.cached_tokens, usage.prompt_tokens);
}

bool Stream::EqualsAlone() const {
  for (int choice = 0; choice < request.choices; ++choice) {
    if (!finishes[choice] || replies[choice] != ReplyAlone(request, choice, recurrent)) return false;
  }
  return status && status->ok();
}

Simulation::Simulation(const EngineOptions& options, const wire::PoolSize& pool)
    : options(options), scheduler(options) {
  Form(pool);
}

StreamPtr Simulation::Submit(EngineRequest request) {
  CHECK_OK(CheckFits(request, options, pool_.device_pages()));
  auto stream = std::make_shared<Stream>(request, options.pages_per_state > 0);
  stream->id = ++last_id_;
  scheduler.Add(stream->id, std::move(request), stream);
  return stream;
}

StreamPtr Simulation::Serve(EngineRequest request) {
  StreamPtr stream = Submit(std::move(request));
  while (!stream->status) CHECK(Step()) << "stalled";
  return stream;
}

bool Simulation::Step() {
  scheduler.Expire(now);
  while (std::optional<wire::Step> step = scheduler.NextStep()) in_flight.push_back(*std::move(step));
  if (check_invariants) scheduler.CheckInvariants();
  CHECK_LE(in_flight.size(), 2);
  if (in_flight.empty()) return false;
  last_step = std::move(in_flight.front());
  in_flight.pop_front();
  std::optional<wire::StepResult> result = worker_->Run(last_step);
  if (!result) {
    ++deaths;
    Lose();
    Form(pool_);
    return true;
  }
  last_result = *std::move(result);
  for (const wire::Chunk& chunk : last_step.prefill()) prefilled_rows += chunk.end() - chunk.begin();
  for (const wire::Encoding& slice : last_step.encodings())
    ++(slice.begin() == 0 ? begun_media : later_slices);
  now += absl::Seconds(last_result.decode_seconds() + last_result.encode_seconds() +
                       last_result.prefill_seconds());
  scheduler.OnStepResult(last_result);
  return true;
}

void Simulation::Steps(int count) {
  for (int i = 0; i < count; ++i) Step();
}

void Simulation::RunUntilIdle() {
  for (int steps = 0; Step(); ++steps) CHECK_LT(steps, 1'000'000) << "no progress";
}

void Simulation::Lose() {
  in_flight.clear();
  worker_.reset();
  scheduler.OnGroupLost(now);
}

void Simulation::Form(const wire::PoolSize& pool) {
  pool_ = pool;
  worker_.emplace(options, pool_, behavior);
  scheduler.OnGroupFormed(pool_);
}

}  // namespace mekong::coordinator
