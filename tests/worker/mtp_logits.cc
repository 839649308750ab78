// mtp_logits FOLDER TOKEN... writes the MTP head's logits at each position to standard output, as floats.
// Serving never shows them, since a wrong guess only costs time.
#include <cstdio>
#include <string>

#include "absl/log/check.h"
#include "checkpoint/checkpoint.h"
#include "kernels/cpu/device.h"
#include "parallel/planner.h"
#include "worker/model.h"
#include "worker/pass_builder.h"

using namespace mekong;  // NOLINT

int main(int argc, char** argv) {
  const int length = argc - 2, pages = kernels::DivideUp(length, kernels::kPageTokens);
  const wire::ModelShape shape = checkpoint::Open(argv[1]).value().shape;
  const wire::ShardPlan plan = parallel::Plan(shape, 1).value();
  const wire::Shard& shard = plan.ranks(0);
  const auto device = kernels::cpu::MakeDevice(1);
  const auto weights = worker::OpenWeights(argv[1], shape, shard, *device, device->FreeBytes()).value();
  const worker::Model model(*weights, shape, shard);
  CHECK_OK(weights->Load());

  wire::Limits limits;
  limits.set_slots(1);
  limits.set_max_model_len(length);
  limits.set_max_prefill_rows(length);
  const worker::Group alone;
  worker::Arena arena(*device);
  worker::Staging staging(*device);
  worker::Slots slots(arena, limits, shard.vocabulary(), plan.pages_per_state());
  worker::PassBuilder passes(*device, alone, arena, slots.tables(), shape, shard, limits, model.widest());
  passes.Prepare(shape.rope(), arena.Array<std::byte>((pages + plan.pages_per_state()) * shard.page_bytes()),
                 staging);

  wire::Admission admission;
  for (int i = 0; i < length; ++i) admission.add_tokens(std::stoi(argv[2 + i]));
  for (int i = 0; i < plan.pages_per_state(); ++i) admission.add_state_pages(pages + i);
  slots.Admit(admission, staging);
  wire::PageGrant grant;
  for (int page = 0; page < pages; ++page) grant.add_pages(page);
  slots.Grant(grant, staging);
  worker::Chunks chunks;
  chunks.Add()->set_end(length);

  const worker::Pass pass = passes.ForChunks(kernels::Phase::kPrefill, chunks, slots, staging);
  const worker::Activations guesses =
      model.mtp()->Forward(pass, passes.PreviousHidden(pass, model.Forward(pass)));
  const kernels::Matrix<float> logits = arena.Rows<float>(length, shape.vocab_size());
  device->Run(kernels::LinearToFloat{kernels::Phase::kDecode, guesses, model.output_head(), logits});
  for (int row = 0; row < length; ++row) std::fwrite(logits[row], sizeof(float), logits.columns, stdout);
}
