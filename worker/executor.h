// Turns a step into work on the device. It queues that work and never waits for it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "worker/media_encoder.h"
#include "worker/model.h"
#include "worker/page_pool.h"
#include "worker/pass_builder.h"
#include "worker/step_outputs.h"
#include "worker/token_sampler.h"

namespace mekong::worker {

// One step's traffic with the host.
struct StepIo {
  Staging staging;
  std::vector<PendingOutput> outputs;
};

class Executor {
 public:
  Executor(kernels::Device& device, const Group& group, Arena& arena, const Model& model,
           const wire::ModelShape& shape, const wire::ShardPlan& plan, const wire::Limits& limits);

  // In this order, before any step.
  absl::Status ReserveScratch();
  void Attach(const PagePool& pool, Staging& staging);
  std::span<int32_t> ExchangeBuffer() const { return passes_.ExchangeBuffer(); }
  // Whenever a group forms, since its ranks must agree on what is cached.
  void ForgetMedia() {
    if (encoder_) encoder_->Forget();
  }

  // The parts of a step.
  void Arrange(const wire::Step& step, StepIo& io);
  void Decode(const wire::Step& step, StepIo& io);
  void RunChunks(kernels::Phase phase, const Chunks& chunks, StepIo& io);

 private:
  // What a decode step's launches depend on.
  struct DecodeShape {
    int sequences;
    int drafts;
    int draft_vocabulary;
    bool cutoffs;
  };
  enum class Stage { kDraft, kVerify, kAccept };

  void RunRecorded(Stage stage, const DecodeShape& shape);
  void Draft(const DecodeShape& shape);
  void Verify(const DecodeShape& shape);
  void Accept(const DecodeShape& shape);

  std::vector<MediaRows> GatherMedia(const Chunks& chunks, Staging& staging);
  void DrawFromChunks(const Chunks& chunks, Activations hidden, StepIo& io);
  void Fork(const wire::Chunk& chunk) const;
  void AppendDrawn(const kernels::Segment* segments, int sequences) const;
  void KeepMtpCurrent(const Pass& pass, Activations hidden, const int32_t* last_rows) const;

  kernels::Device& device_;
  const Model& model_;
  wire::ModelShape::Rope rope_;
  wire::Limits limits_;
  int first_token_;
  const PagePool* pool_ = nullptr;
  Slots slots_;
  PassBuilder passes_;
  TokenSampler sampler_;
  std::optional<MediaEncoder> encoder_;
  Activations media_rows_;  // by row of the pass

  int32_t* decoding_slots_;
  std::vector<int32_t> uploaded_slots_;  // what decoding_slots_ holds
  int32_t* last_rows_;                   // [sequences]
  kernels::Repeat* repeats_;
  int32_t* draw_sources_;  // for each draw after chunks, its row
  kernels::Segment* drawing_segments_;
};

}  // namespace mekong::worker
