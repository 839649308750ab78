// Times whole steps of a checkpoint on the CPU, from the step's message to its result.
#include <fstream>
#include <string>

#include "absl/flags/flag.h"
#include "absl/log/check.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "checkpoint/checkpoint.h"
#include "kernels/cpu/device.h"
#include "tests/benchmarks/admissions.h"
#include "tests/benchmarks/expert_counter.h"
#include "tests/benchmarks/floors.h"
#include "tests/benchmarks/images.h"
#include "tests/benchmarks/limits.h"
#include "tests/worker/ranks.h"

ABSL_FLAG(std::string, model, "", "A checkpoint's folder, or a GGUF file");
ABSL_FLAG(std::string, quantize, "", "As for mekong serve");
ABSL_FLAG(int, tp, 1, "Ranks, which share the threads");

namespace mekong::benchmarks {
namespace {

using kernels::kPageTokens;
using worker::Ranks;

constexpr int kSlots = 64, kLongPrompt = 32768, kMaxLength = kLongPrompt + 1024, kPrefillRows = 512,
              kDrafts = 3, kDraftVocabulary = 32768;

worker::RunnerOptions Options(const wire::ModelShape& shape, int ranks) {
  worker::RunnerOptions options{.quantize = absl::GetFlag(FLAGS_quantize),
                                .threads = std::max(absl::GetFlag(FLAGS_threads) / ranks, 1)};
  options.limits.set_slots(kSlots);
  options.limits.set_max_model_len(kMaxLength);
  options.limits.set_max_prefill_rows(kPrefillRows);
  options.limits.set_max_decode_rows(kSlots * (1 + kDrafts));
  options.limits.set_max_drafts(kDrafts);
  options.limits.set_token_count(shape.vocab_size());
  return options;
}

class Bench {
 public:
  Bench(const checkpoint::Checkpoint& model, Ranks& ranks, ExpertCounter& experts)
      : shape_(model.shape),
        floors_(model, absl::GetFlag(FLAGS_quantize)),
        ranks_(ranks),
        experts_(experts) {}

  // The last `length` tokens of a prompt, from `position` on.
  void Prefill(int length, int position = 0) {
    std::string name = absl::StrFormat("Prefill, %d tokens", length);
    if (position > 0) name = absl::StrFormat("Prefill at %d, %d tokens", position, length);
    if (!Wanted(name)) return;
    const auto prepare = [&] {
      Admit(1, position + length);
      FillCache(position);
    };
    const auto run = [&] { RunPrompt(1, position, position + length); };
    const double experts = ExpertsRead(std::min(length, kPrefillRows), run, prepare);
    Report(name, floors_.Pass(1, length, position, 1, experts), run, prepare);
  }

  // The tower, and then the prefill of the image's tokens.
  void Image(int side) {
    const std::string name = absl::StrFormat("Image, %d x %d, to first token", side, side);
    if (!Wanted(name) || !shape_.has_vision()) return;
    const int length = side * side / (kTokenSide * kTokenSide);
    Work work = floors_.Pass(1, length, 0, 1);
    work.flops += TowerFlops(shape_, length);
    wire::Step tower;
    const wire::Medium& image =
        (*tower.add_encodings() = EncodeNoise(shape_, absl::GetFlag(FLAGS_tp), side)).medium();
    const auto run = [&] {
      ranks_.Run(tower);
      RunPrompt(1, 0, length);
    };
    Report(name, work, run, [&] { Admit(1, length, &image); });
  }

  // With random weights no draft is right, so the tokens counted are those that are verified.
  void Decode(int sequences, int drafts, int length) {
    const std::string name =
        absl::StrFormat("Decode, %d streams at %d with %d drafts", sequences, length, drafts);
    if (!Wanted(name)) return;
    wire::Step step;
    for (int slot = 0; slot < sequences; ++slot) step.add_decode(slot);
    step.set_drafts(drafts);
    step.set_draft_vocabulary(std::min(kDraftVocabulary, shape_.vocab_size()));
    const auto run = [&] {
      for (int i = 0; i < kStepsPerRun; ++i) ranks_.Run(step);
    };
    int runs_left = 0;
    const auto prepare = [&] {
      if (runs_left-- > 0) return;
      const int last_page = (length - 1) / kPageTokens * kPageTokens;
      Admit(sequences, length);
      FillCache(last_page);
      RunPrompt(sequences, last_page, length);
      run();  // after which the streams' tokens differ
      runs_left = kReplyTokens / (kStepsPerRun * (1 + drafts)) - 2;
    };
    const int rows_each = 1 + drafts;
    Work work = floors_.Pass(sequences, rows_each, length, rows_each,
                             ExpertsRead(sequences * rows_each, run, prepare));
    work.times = kStepsPerRun;
    Report(name, work, run, prepare);
  }

 private:
  static constexpr int kReplyTokens = 4 * kPageTokens;
  // Steps differ in the experts that they read and in whether they write the GDN state.
  static constexpr int kStepsPerRun = 4;

  double ExpertsRead(int rows, absl::FunctionRef<void()> run, absl::FunctionRef<void()> prepare) {
    if (!shape_.has_experts()) return 0;
    prepare();
    return experts_.ShareRead(rows, run);
  }

  void Admit(int sequences, int length, const wire::Medium* image = nullptr) {
    wire::Step step =
        Admissions(sequences, length, kReplyTokens, ranks_.pages_per_state(), shape_.vocab_size());
    if (image != nullptr) *step.mutable_admissions(0)->add_media() = *image;
    ranks_.Run(step);
    grants_ = step.grants();
  }

  // Stands in for the first slot's prompt up to `end`, with copies of its first page.
  void FillCache(int end) {
    if (end == 0) return;
    RunPrompt(1, 0, kPageTokens);
    wire::Step step;
    wire::PageCopy& copy = *step.add_copies();
    for (int page = 1; page < end / kPageTokens; ++page) {
      copy.add_from_pages(grants_[0].pages(0));
      copy.add_to_pages(grants_[0].pages(page));
    }
    ranks_.Run(step);
  }

  // Runs part of the first slot's prompt. The others, if any, get their own copies of the result.
  void RunPrompt(int sequences, int first, int end) {
    for (int begin = first; begin < end; begin += kPrefillRows) {
      wire::Step step;
      wire::Chunk& chunk = *step.add_prefill();
      (*chunk.mutable_embeddings())[0] = 0;  // of the image, if there is one
      chunk.set_begin(begin);
      chunk.set_end(std::min(begin + kPrefillRows, end));
      for (int slot = 1; slot < sequences && chunk.end() == end; ++slot) chunk.add_forks(slot);
      ranks_.Run(step);
    }
    wire::Step step;
    for (int slot = 1; slot < sequences; ++slot) {
      wire::PageCopy& copy = *step.add_copies();
      *copy.mutable_from_pages() = grants_[0].pages();
      *copy.mutable_to_pages() = grants_[slot].pages();
    }
    ranks_.Run(step);
  }

  const wire::ModelShape& shape_;
  Floors floors_;
  Ranks& ranks_;
  ExpertCounter& experts_;
  google::protobuf::RepeatedPtrField<wire::PageGrant> grants_;
};

double PeakResidentGib() {
  std::ifstream status("/proc/self/status");
  for (std::string word; word != "VmHWM:" && status >> word;) continue;
  double kib = 0;
  status >> kib;
  return kib / (1 << 20);
}

void Main() {
  const absl::Time start = absl::Now();
  const absl::StatusOr<checkpoint::Checkpoint> checkpoint = checkpoint::Open(absl::GetFlag(FLAGS_model));
  QCHECK_OK(checkpoint);
  const worker::RunnerOptions options = Options(checkpoint->shape, absl::GetFlag(FLAGS_tp));
  auto device = std::make_unique<ExpertCounter>(kernels::cpu::MakeDevice(options.threads));
  ExpertCounter& experts = *device;
  Ranks ranks(*checkpoint, absl::GetFlag(FLAGS_tp), options, std::move(device));
  absl::PrintF("TP %d, loaded in %.2f s\n", absl::GetFlag(FLAGS_tp),
               absl::ToDoubleSeconds(absl::Now() - start));

  Bench bench(*checkpoint, ranks, experts);
  bench.Prefill(16);
  bench.Prefill(512);
  bench.Prefill(4096);
  bench.Prefill(512, kLongPrompt - 512);
  bench.Image(1024);
  bench.Decode(1, 0, 128);
  bench.Decode(1, kDrafts, 128);
  bench.Decode(1, 0, 4096);
  bench.Decode(1, 0, kLongPrompt);
  bench.Decode(4, 0, 128);
  bench.Decode(16, 0, 128);
  bench.Decode(32, 0, 128);
  bench.Decode(kSlots, 0, 128);
  absl::PrintF("Peak memory %.2f GiB, with the cache that was used\n",
               PeakResidentGib() - kProbeBytes / 0x1p30);
}

}  // namespace
}  // namespace mekong::benchmarks

int main(int argc, char** argv) {
  mekong::benchmarks::Start(argc, argv);
  mekong::benchmarks::Main();
}
