// Times one rank's whole steps on a GPU, with random weights and no collectives, and then each kind of op
// that the step ran, over all its layers in one graph. Prints a JSON object a line, which check.py lays out.
#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/log/check.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "checkpoint/config.h"
#include "checkpoint/vision_config.h"
#include "kernels/cuda/device.h"
#include "parallel/planner.h"
#include "tests/benchmarks/admissions.h"
#include "tests/benchmarks/images.h"
#include "tests/gpu/random_weights.h"
#include "tests/gpu/tracing_device.h"
#include "tests/kernels/random_rows.h"
#include "worker/executor.h"

ABSL_FLAG(std::string, model, "", "A folder with config.json");
ABSL_FLAG(std::string, format, "", "Of the weights, instead of the config's: Int4NestedMin32 is Q4_K");
ABSL_FLAG(int, tp, 1, "The degree, of which the first rank is run");
ABSL_FLAG(int, prompt, 8192, "Tokens of the prefill step");
ABSL_FLAG(int, context, 2048, "Tokens that each decoding stream has, at most --prompt");
ABSL_FLAG(std::vector<std::string>, streams, (std::vector<std::string>{"1", "16", "64", "256"}),
          "Of decode steps");
ABSL_FLAG(int, image, 0, "Time only the vision tower, on a square with so many pixels a side");
ABSL_FLAG(int, drafts, 0, "MTP drafts in each decode step");
ABSL_FLAG(int, repeats, 32, "Decode steps that are timed together");
ABSL_FLAG(double, terabytes, 3.0, "The memory bandwidth that floors assume, in a second");
ABSL_FLAG(double, teraflops, 790, "The bf16 rate that floors assume");

namespace mekong::benchmarks {
namespace {

constexpr int kDraftVocabulary = 32768;
constexpr int kRounds = 3;
constexpr int64_t kGraphBytes = 256 << 20;

kernels::WeightFormat ChosenFormat(const checkpoint::Config& config) {
  const std::string name = absl::GetFlag(FLAGS_format);
  std::string names;
  for (const kernels::WeightFormat format : kernels::kIntegerFormats) {
    if (FormatName(format) == name) return format;
    names += " " + FormatName(format);
  }
  QCHECK(name.empty()) << "--format takes one of" << names;
  const bool fp8 = config.quantization.method == checkpoint::QuantizationConfig::Method::kFp8;
  return fp8 ? kernels::kFp8Format : kernels::kBf16Format;
}

wire::Limits MakeLimits(const wire::ModelShape& shape, int slots, int reply_tokens) {
  wire::Limits limits;
  limits.set_slots(slots);
  limits.set_max_prefill_rows(kernels::RoundUp(absl::GetFlag(FLAGS_prompt), kernels::kPageTokens));
  limits.set_max_model_len(limits.max_prefill_rows() + reply_tokens);
  limits.set_max_drafts(absl::GetFlag(FLAGS_drafts));
  limits.set_max_decode_rows(slots * (1 + limits.max_drafts()));
  limits.set_token_count(shape.vocab_size());
  return limits;
}

// Moves nothing, and counts what a rank would receive.
struct CountingCommunicator final : parallel::Communicator {
  void AllGather(void* /*buffer*/, int64_t bytes) override { ++collectives, bytes_from_each += bytes; }
  void AllToAll(const void* /*from*/, void* to, int64_t bytes) override { AllGather(to, bytes); }
  absl::Status Check() override { return absl::OkStatus(); }

  int collectives = 0;
  int64_t bytes_from_each = 0;
};

class Bench {
 public:
  Bench(const checkpoint::Config& config, int slots)
      : shape_(config.shape),
        plan_(parallel::Plan(shape_, absl::GetFlag(FLAGS_tp)).value()),
        limits_(MakeLimits(shape_, slots, reply_tokens_)),
        device_(kernels::cuda::MakeDevice(0).value(),
                {absl::GetFlag(FLAGS_terabytes) * 1e12, absl::GetFlag(FLAGS_teraflops) * 1e12}),
        group_{.ranks = plan_.ranks_size()},
        model_(*RandomWeights(shape_, plan_.ranks(0), ChosenFormat(config), device_, arena_, io_.staging),
               shape_, plan_.ranks(0)),
        executor_(device_, group_, arena_, model_, options_) {
    QCHECK_OK(arena_.status());
    device_.RouteAtRandom(std::max(limits_.max_prefill_rows(), limits_.max_decode_rows()),
                          shape_.experts().count(), shape_.experts().per_token());
    QCHECK_OK(executor_.ReserveScratch());
    const int64_t page_bytes = plan_.ranks(0).page_bytes();
    wire::PoolSize size;
    size.set_device_pages(shape_.has_vision() ? 1 : (device_.FreeBytes() - kGraphBytes) / page_bytes);
    pool_.emplace(device_, arena_, page_bytes, size);
    QCHECK_OK(arena_.status());
    executor_.Attach(*pool_, io_.staging);
  }

  void Prefill(int length) {
    QCHECK(Admit(1, length)) << "the prompt does not fit";
    const auto step = [&] { RunPrompt(1, length); };
    const auto [trace, traffic] = Follow(0, step);
    Report(absl::StrFormat(R"("phase": "prefill", "streams": 1, "context": 0, "tokens": %d)", length),
           Seconds(step), trace, traffic);
  }

  void Tower(int side) {
    const wire::Encoding image = EncodeNoise(shape_, group_.ranks, side);
    const int tokens = image.medium().rows() * image.medium().columns();
    worker::MediaEncoder encoder(device_, group_, arena_, model_.vision().value(), shape_, tokens);
    QCHECK_OK(arena_.status());
    QCHECK_OK(device_.ReserveScratch([&] { encoder.Measure(); }));
    encoder.Prepare(io_.staging);
    const double seconds = Seconds([&] { encoder.Encode(image, io_.staging); });
    Print(absl::StrFormat(R"("phase": "vision tower", "streams": 1, "context": 0, "tokens": %d)", tokens),
          R"("op": "Step")", 1, seconds,
          TowerFlops(shape_, tokens) / group_.ranks / (absl::GetFlag(FLAGS_teraflops) * 1e12));
  }

  // Only the first stream's pages hold its prompt, which makes no difference to the time.
  void Decode(int streams, int context) {
    if (!Admit(streams, context)) return;
    RunPrompt(streams, context);
    wire::Step step;
    for (int slot = 0; slot < streams; ++slot) step.add_decode(slot);
    step.set_drafts(limits_.max_drafts());
    step.set_draft_vocabulary(std::min(kDraftVocabulary, shape_.vocab_size()));
    const auto [trace, traffic] = Follow(context, [&] { QCHECK_OK(executor_.Decode(step, io_)); });
    const double seconds = Seconds([&] {
      for (int i = 0; i < repeats_; ++i) QCHECK_OK(executor_.Decode(step, io_));
    });
    Report(absl::StrFormat(R"("phase": "decode", "streams": %d, "context": %d, "tokens": %d)", streams,
                           context, streams),
           seconds / repeats_, trace, traffic);
  }

 private:
  bool Admit(int streams, int length) {
    const wire::Step step =
        Admissions(streams, length, reply_tokens_, plan_.pages_per_state(), shape_.vocab_size());
    if (*step.grants().rbegin()->pages().rbegin() >= pool_->size().device_pages()) return false;
    executor_.Arrange(step, io_);
    return true;
  }

  void RunPrompt(int streams, int length) {
    wire::Step step;
    wire::Chunk& chunk = *step.add_prefill();
    chunk.set_end(length);
    for (int slot = 1; slot < streams; ++slot) chunk.add_forks(slot);
    executor_.RunChunks(kernels::Phase::kPrefill, step.prefill(), io_);
  }

  // The step's ops, and its collectives as members of a JSON object.
  std::pair<Trace, std::string> Follow(int context, absl::FunctionRef<void()> step) {
    auto counter = std::make_unique<CountingCommunicator>();
    const CountingCommunicator& counted = *counter;
    group_.communicator = std::move(counter);
    Trace trace = device_.Follow(context, step);
    const int others = group_.ranks - 1;
    return {std::move(trace),
            absl::StrFormat(R"("collectives": %d, "received": %d)", others > 0 ? counted.collectives : 0,
                            others * counted.bytes_from_each)};
  }

  // The median of a few rounds, after one that records any graphs.
  double Seconds(absl::FunctionRef<void()> work) {
    std::vector<std::unique_ptr<kernels::Fence>> fences;
    for (int round = 0; round <= kRounds; ++round) {
      work();
      fences.push_back(device_.Mark());
    }
    QCHECK_OK(group_.Await(*fences.back()));
    std::vector<double> times(kRounds);
    for (int round = 0; round < kRounds; ++round)
      times[round] = fences[round + 1]->SecondsSince(*fences[round]);
    std::ranges::sort(times);
    return times[kRounds / 2];
  }

  static void Print(const std::string& scene, const std::string& what, int count, double time, double floor) {
    absl::PrintF("{%s, %s, \"count\": %d, \"ms\": %g, \"floor\": %g}\n", scene, what, count,
                 1e3 * time / count, 1e3 * floor / count);
  }

  void Report(const std::string& scene, double seconds, const Trace& trace, const std::string& traffic) {
    double floor = 0;
    for (const auto& [description, group] : trace) floor += group.floor_seconds;
    Print(scene, R"("op": "Step", )" + traffic, 1, seconds, floor);
    for (const auto& [description, group] : trace) {
      device_.ForgetRecords();
      const auto run_all = [&] {
        for (const kernels::Op& op : group.ops) device_.Run(op);
      };
      Print(scene, description, group.ops.size(), Seconds([&] { device_.RunRecorded(0, run_all); }),
            group.floor_seconds);
    }
    device_.ForgetRecords();
  }

  const int repeats_ = absl::GetFlag(FLAGS_repeats);
  const int reply_tokens_ = (2 + (kRounds + 1) * repeats_) * (1 + absl::GetFlag(FLAGS_drafts));
  const wire::ModelShape shape_;
  const wire::ShardPlan plan_;
  const wire::Limits limits_;
  const worker::RunnerOptions options_ = {.shape = shape_, .plan = plan_, .limits = limits_};
  TracingDevice device_;
  worker::Group group_;
  worker::Arena arena_{device_};
  worker::StepIo io_{worker::Staging(device_)};
  worker::Model model_;
  worker::Executor executor_;
  std::optional<worker::PagePool> pool_;
};

void Main() {
  QCHECK_GT(kernels::cuda::DeviceCount(), 0) << "there is no GPU";
  QCHECK_LE(absl::GetFlag(FLAGS_context), absl::GetFlag(FLAGS_prompt));
  absl::StatusOr<checkpoint::Config> config = checkpoint::ReadConfig(absl::GetFlag(FLAGS_model));
  QCHECK_OK(config);
  config->shape.set_mtp(absl::GetFlag(FLAGS_drafts) > 0);
  const int image = absl::GetFlag(FLAGS_image);
  if (image > 0) QCHECK_OK(checkpoint::ReadVisionConfig(absl::GetFlag(FLAGS_model), config->shape));
  std::vector<int> streams;
  int slots = 1;
  for (const std::string& word : absl::GetFlag(FLAGS_streams)) {
    QCHECK(absl::SimpleAtoi(word, &streams.emplace_back()) && streams.back() > 0)
        << "--streams takes positive numbers";
    slots = std::max(slots, streams.back());
  }
  Bench bench(*config, slots);
  if (image > 0) return bench.Tower(image);
  bench.Prefill(absl::GetFlag(FLAGS_prompt));
  for (const int count : streams) bench.Decode(count, absl::GetFlag(FLAGS_context));
}

}  // namespace
}  // namespace mekong::benchmarks

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  mekong::benchmarks::Main();
}
