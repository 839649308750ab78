// The parameters that the model is built from. Each is one rank's slices of one or more stored tensors.
#pragma once

namespace mekong::checkpoint {

enum class Parameter {
  // Of the whole model.
  kEmbedding,
  kFinalNorm,
  kOutputHead,  // absent when the embedding is tied
  kMtpEmbeddingNorm,
  kMtpHiddenNorm,
  kMtpProjection,  // whole on every rank
  kMtpFinalNorm,

  // Of every layer.
  kMixerNorm,
  kFfnNorm,
  kFfnUp,  // gate rows, then value rows: of the dense network or the shared expert
  kFfnDown,

  // Of attention layers.
  kQkv,  // rows in the order of kernels::Attention::qkv
  kQueryNorm,
  kKeyNorm,
  kAttentionOut,

  // Of GDN layers.
  kGdnIn,     // q, k, v and z rows, in the order of kernels::GatedDelta::in
  kGdnGates,  // b and a rows
  kGdnConv,   // [taps, channels]
  kGdnALog,
  kGdnDtBias,
  kGdnNorm,
  kGdnOut,

  // Of layers with experts.
  kRouter,  // every expert's row, then the shared expert's gate
  kExpertsUp,
  kExpertsDown,

  // Of the vision tower, which is whole on every rank. All but the first have a bias.
  kVisionPlaces,  // [position_side^2, width]
  kVisionPatch,
  kMergerNorm,
  kMergerUp,
  kMergerDown,

  // Of its blocks, with heads and feed-forward columns padded.
  kVisionAttentionNorm,
  kVisionQuery,
  kVisionKeyValue,
  kVisionOut,
  kVisionFfnNorm,
  kVisionUp,
  kVisionDown,
};

}  // namespace mekong::checkpoint
