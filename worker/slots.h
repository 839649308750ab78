// The running sequences: their tables on the device, and the little that the host keeps of them.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/sequences.h"
#include "proto/model.pb.h"
#include "proto/step.pb.h"
#include "worker/arena.h"
#include "worker/staging.h"

namespace mekong::worker {

// Device memory, indexed by slot.
struct SlotTables {
  kernels::Matrix<int32_t> history;  // every token, then any drafts
  kernels::Matrix<int32_t> kv_pages;
  kernels::Matrix<int32_t> state_pages;
  kernels::Matrix<uint16_t> counts;  // over this rank's vocabulary
  kernels::Matrix<kernels::TokenBias> biases;
  kernels::SamplingParams* params;
  kernels::Cursor* cursors;
  int32_t* rope_shifts;  // of the positions that follow the last medium
};

// A slot's tenant, as it was admitted.
struct Sequence {
  std::vector<int32_t> tokens;
  int prompt_length = 0;
  kernels::SamplingParams params{};
  std::vector<int32_t> kv_pages;
  std::vector<int32_t> state_pages;
  std::vector<wire::Medium> media;
};

class Slots {
 public:
  Slots(Arena& arena, const wire::Limits& limits, const wire::Range& vocabulary, int pages_per_state);

  const SlotTables& tables() const { return tables_; }
  const Sequence& operator[](int slot) const { return sequences_.at(slot); }

  void Admit(const wire::Admission& admission, Staging& staging);
  void Grant(const wire::PageGrant& grant, Staging& staging);

 private:
  std::vector<uint16_t> CountTokens(const Sequence& sequence) const;

  int first_token_;
  SlotTables tables_;
  std::vector<Sequence> sequences_;
};

}  // namespace mekong::worker
