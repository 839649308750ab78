// Sampling over a vocabulary that is split among ranks:
//
//   ScoreTokens -> [gather scores -> FindCutoff] -> MakeShortlist -> gather shortlists -> ChooseToken
//
// The token drawn is the one with the largest score plus Gumbel noise among those that top-k, top-p and
// min-p leave, in that order. The noise is a pure function of (seed, choice, position, token).
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/types.h"

namespace mekong::kernels {

inline constexpr int kMaxCandidates = 64;
inline constexpr int kMaxAlternatives = 20;
inline constexpr int kMaxBiases = 1024 + 256;  // logit biases and stop tokens

struct SamplingParams {
  uint64_t seed;
  int32_t choice;
  float temperature;  // positive: greedy is top_k = 1
  int32_t top_k;      // 0 is no limit
  float top_p, min_p;
  float presence_penalty, frequency_penalty, repetition_penalty;
  int32_t biases;               // entries in the slot's row of Sampler::biases
  int32_t alternatives;         // -1 asks for no logprobs
  int32_t prompt_alternatives;  // likewise
  bool masked;                  // its draws have rows in Sampler::masks

  MEKONG_HOST_DEVICE bool Penalized() const {
    return presence_penalty != 0 || frequency_penalty != 0 || repetition_penalty != 1;
  }
  // The ranks' top_k best tokens decide the draw.
  MEKONG_HOST_DEVICE bool Narrow() const { return top_k > 0 && top_k <= kMaxCandidates; }
  // It takes every rank's scores to tell which tokens are left.
  MEKONG_HOST_DEVICE bool NeedsCutoff() const { return !Narrow() && (top_k > 0 || top_p < 1 || min_p > 0); }
};

struct TokenBias {
  int32_t token;
  float bias;
  int32_t banned_before;  // a position
};

// What to do with one row of logits.
struct Draw {
  int32_t slot;
  int32_t position;      // of the token to draw
  int32_t uncounted;     // drafts just before `position` that Sampler::counts lacks
  int32_t given;         // a prompt token, whose logprob is wanted in place of a draw; else -1
  int32_t alternatives;  // -1 asks for no logprobs
  int32_t mask_row;      // or -1
};

// In a count of Sampler::counts, this bit marks the prompt's tokens; the rest counts the reply's, saturating.
inline constexpr uint16_t kInPrompt = 0x8000;

MEKONG_HOST_DEVICE inline uint16_t CountOneMore(uint16_t count) {
  return (count & ~kInPrompt) == kInPrompt - 1 ? count : count + 1;
}

// What the sampling ops know about the sequences. Pointers are to device memory.
struct Sampler {
  const Draw* draws;               // [rows]
  const SamplingParams* params;    // [slot]
  Matrix<const int32_t> tokens;    // [slot, position]
  Matrix<const uint16_t> counts;   // [slot, column]; kept only for slots that are Penalized()
  Matrix<const TokenBias> biases;  // [slot, entry], in rising order of token
  Matrix<const uint32_t> masks;    // [mask_row, token / 32]: bit token % 32 allows the token
  int first_token;                 // of this rank's logits: token = first_token + column
  int token_count;                 // ids from here up are never drawn
};

MEKONG_HOST_DEVICE inline float Penalize(const SamplingParams& params, float logit, uint16_t count) {
  if (count == 0) return logit;
  logit = logit > 0 ? logit / params.repetition_penalty : logit * params.repetition_penalty;
  const int in_reply = count & ~kInPrompt;
  return in_reply > 0 ? fmaf(-params.frequency_penalty, in_reply, logit) - params.presence_penalty : logit;
}

// A token's score, in full. Backends may treat the common cases in bulk, and call this for the few tokens
// that have a bias or are among the uncounted drafts.
MEKONG_HOST_DEVICE inline float Score(const Sampler& sampler, const Draw& draw, int column, float logit) {
  const SamplingParams& params = sampler.params[draw.slot];
  const int token = sampler.first_token + column;
  if (token >= sampler.token_count) return -INFINITY;
  if (draw.mask_row >= 0 && !(sampler.masks[draw.mask_row][token / 32] >> token % 32 & 1)) return -INFINITY;

  const TokenBias* biases = sampler.biases[draw.slot];
  int low = 0;
  for (int high = params.biases; low < high;) {
    const int middle = (low + high) / 2;
    if (biases[middle].token < token) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  if (low < params.biases && biases[low].token == token) {
    if (draw.position < biases[low].banned_before) return -INFINITY;
    logit += biases[low].bias;
  }

  if (params.Penalized()) {
    uint16_t count = sampler.counts[draw.slot][column];
    for (int back = 1; back <= draw.uncounted; ++back) {
      if (sampler.tokens[draw.slot][draw.position - back] == token) count = CountOneMore(count);
    }
    logit = Penalize(params, logit, count);
  }
  return logit * (1 / params.temperature);
}

// SplitMix64's finaliser.
MEKONG_HOST_DEVICE inline uint64_t Mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

inline constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

MEKONG_HOST_DEVICE inline uint64_t NoiseKey(const SamplingParams& params, int position) {
  return Mix(Mix(params.seed + kGoldenRatio) ^ (static_cast<uint64_t>(params.choice) << 32 | position));
}

// In (0, 1). Small values make large noise, and a float resolves those finely. Gumbel(u) <= -log(u), so a
// backend can rule most tokens out before it takes a logarithm.
MEKONG_HOST_DEVICE inline float Uniform(uint64_t key, int token) {
  const auto bits = static_cast<uint32_t>(Mix(key + token * kGoldenRatio) >> 32);
  return fminf((static_cast<float>(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
}

MEKONG_HOST_DEVICE inline float Gumbel(float uniform) { return -logf(-log1pf(-uniform)); }

// scores[row][column] = Score(...). Columns past the logits', which even out the ranks' widths, get
// -infinity. A rank may have no columns of logits.
struct ScoreTokens {
  Sampler sampler;
  Matrix<const float> logits;
  Matrix<float> scores;
};

// For each row that NeedsCutoff(), a score that parts the tokens which top-k, top-p and min-p leave from the
// rest; those within 2^-17 of the last one left stay too. Top-p keeps the fewest best tokens whose share of
// what top-k left reaches top_p. Other rows get -infinity.
struct FindCutoff {
  Sampler sampler;
  Matrix<const float> scores;  // rank 0's
  int ranks;
  int64_t rank_stride;
  float* cutoffs;  // [rows]
};

struct Candidate {
  int32_t token;
  float score;
  float logit;
};

struct Alternative {
  int32_t token;
  float logit;
};

// One rank's summary of one row. Both lists are in falling order, the lower token first on a tie.
struct alignas(16) Shortlist {
  int32_t finite;  // whether every logit is
  // Narrow(): the top_k best scores. Otherwise the one with the best score + Gumbel(Uniform()) of those at or
  // above the cutoff. Never a score of -infinity; none for a given token.
  int32_t candidate_count;
  // The next four are set only where the draw asks for logprobs.
  int32_t alternative_count;
  float max_logit;    // -infinity without columns
  float sum_exp;      // of logit - max_logit
  float given_logit;  // -infinity where another rank holds the given token
  Candidate candidates[kMaxCandidates];
  Alternative alternatives[kMaxAlternatives];
};

struct MakeShortlist {
  Sampler sampler;
  Matrix<const float> logits;
  Matrix<const float> scores;
  const float* cutoffs;   // [rows], or null for no cutoff
  Shortlist* shortlists;  // [rows]
};

}  // namespace mekong::kernels
