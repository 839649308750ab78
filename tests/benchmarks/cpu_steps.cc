// Times whole steps of a bf16 checkpoint on the CPU, from the step's message to its result.
#include <fstream>
#include <string>

#include "absl/flags/flag.h"
#include "absl/log/check.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "checkpoint/checkpoint.h"
#include "tests/benchmarks/admissions.h"
#include "tests/benchmarks/floors.h"
#include "tests/benchmarks/images.h"
#include "tests/benchmarks/limits.h"
#include "tests/worker/ranks.h"

ABSL_FLAG(std::string, model, "", "A checkpoint's folder");
ABSL_FLAG(int, tp, 1, "Ranks, which share the threads");

namespace mekong::benchmarks {
namespace {

using kernels::kPageTokens;
using worker::Ranks;

constexpr int kSlots = 32, kMaxLength = 8192, kPrefillRows = 512, kDrafts = 3, kDraftVocabulary = 32768;

worker::RunnerOptions Options(const wire::ModelShape& shape, int ranks) {
  worker::RunnerOptions options{.threads = std::max(absl::GetFlag(FLAGS_threads) / ranks, 1)};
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
  Bench(const checkpoint::Checkpoint& model, Ranks& ranks)
      : shape_(model.shape), floors_(model), ranks_(ranks) {}

  void Prefill(int length) {
    const std::string name = absl::StrFormat("Prefill, %d tokens", length);
    if (!Wanted(name)) return;
    Report(name, floors_.Pass(1, length, 0, 1), [&] { RunPrompt(1, length); }, [&] { Admit(1, length); });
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
      RunPrompt(1, length);
    };
    Report(name, work, run, [&] { Admit(1, length, &image); });
  }

  // With random weights no draft is right, so the tokens counted are those that are verified.
  void Decode(int sequences, int drafts, int length) {
    const std::string name =
        absl::StrFormat("Decode, %d streams at %d, %d drafts", sequences, length, drafts);
    if (!Wanted(name)) return;
    wire::Step step;
    for (int slot = 0; slot < sequences; ++slot) step.add_decode(slot);
    step.set_drafts(drafts);
    step.set_draft_vocabulary(std::min(kDraftVocabulary, shape_.vocab_size()));
    int room = 0;
    const auto make_room = [&] {
      room -= 1 + drafts;
      if (room >= 0) return;
      Admit(sequences, length);
      RunPrompt(sequences, length);
      room = kReplyTokens - 1 - drafts;
    };
    Report(
        name, floors_.Pass(sequences, 1 + drafts, length, 1 + drafts), [&] { ranks_.Run(step); }, make_room);
  }

 private:
  static constexpr int kReplyTokens = 4 * kPageTokens;

  void Admit(int sequences, int length, const wire::Medium* image = nullptr) {
    wire::Step step =
        Admissions(sequences, length, kReplyTokens, ranks_.pages_per_state(), shape_.vocab_size());
    if (image != nullptr) *step.mutable_admissions(0)->add_media() = *image;
    ranks_.Run(step);
    grants_ = step.grants();
  }

  // Runs the first slot's prompt, and gives the others their own copies of the result.
  void RunPrompt(int sequences, int length) {
    for (int begin = 0; begin < length; begin += kPrefillRows) {
      wire::Step step;
      wire::Chunk& chunk = *step.add_prefill();
      (*chunk.mutable_embeddings())[0] = 0;  // of the image, if there is one
      chunk.set_begin(begin);
      chunk.set_end(std::min(begin + kPrefillRows, length));
      for (int slot = 1; slot < sequences && chunk.end() == length; ++slot) chunk.add_forks(slot);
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
  Ranks ranks(*checkpoint, absl::GetFlag(FLAGS_tp), Options(checkpoint->shape, absl::GetFlag(FLAGS_tp)));
  absl::PrintF("TP %d, loaded in %.2f s\n", absl::GetFlag(FLAGS_tp),
               absl::ToDoubleSeconds(absl::Now() - start));

  Bench bench(*checkpoint, ranks);
  bench.Prefill(16);
  bench.Prefill(512);
  bench.Prefill(4096);
  bench.Image(1024);
  bench.Decode(1, 0, 128);
  bench.Decode(1, kDrafts, 128);
  bench.Decode(1, 0, 4096);
  bench.Decode(4, 0, 128);
  bench.Decode(16, 0, 128);
  bench.Decode(32, 0, 128);
  absl::PrintF("Peak memory %.2f GiB, with the cache that was used\n",
               PeakResidentGib() - kProbeBytes / 0x1p30);
}

}  // namespace
}  // namespace mekong::benchmarks

int main(int argc, char** argv) {
  mekong::benchmarks::Start(argc, argv);
  mekong::benchmarks::Main();
}
