#pragma once

#include <random>

#include "kernels/cache_layout.h"
#include "proto/step.pb.h"

namespace mekong::benchmarks {

// Each slot gets the same prompt and pages of its own, and samples as the model cards advise.
inline wire::Step Admissions(int sequences, int length, int reply_tokens, int pages_per_state,
                             int vocabulary) {
  wire::Step step;
  int page = 0;
  for (int slot = 0; slot < sequences; ++slot) {
    wire::Admission& admission = *step.add_admissions();
    admission.set_slot(slot);
    std::minstd_rand random(length);
    for (int i = 0; i < length; ++i) admission.add_tokens(random() % vocabulary);
    admission.set_prompt_length(length);
    for (int i = 0; i < pages_per_state; ++i) admission.add_state_pages(page++);
    wire::Sampling& sampling = *admission.mutable_sampling();
    sampling.set_seed(slot);
    sampling.set_temperature(1);
    sampling.set_top_k(20);
    sampling.set_top_p(0.95f);
    sampling.set_repetition_penalty(1);

    wire::PageGrant& grant = *step.add_grants();
    grant.set_slot(slot);
    for (int i = 0; i < length + reply_tokens; i += kernels::kPageTokens) grant.add_pages(page++);
  }
  return step;
}

}  // namespace mekong::benchmarks
