// Gated DeltaNet's recurrence. A strip of the state comes from memory once, whatever the number of tokens,
// and the next is fetched meanwhile.
#include <algorithm>
#include <cstring>

#include "kernels/cpu/run.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gdn_decode.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "kernels/cpu/gdn_head-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE::gdn {
namespace {

using StripRow = Floats[kStripVectors];

// Takes one strip through some tokens. A token's output follows from the state before it, as
// decay * S^T q + (q.k) * delta, so the last token's update is made only if it is kept.
class Recurrence {
 public:
  // The updates of the first `kept` tokens are made in place, and later ones in `spare`.
  static void Run(Tokens& tokens, int kept, int column, Strip& strip, Strip& spare, const Strip& upcoming) {
    const int last = tokens.count - 1;
    Recurrence recurrence(tokens, column, upcoming, /*sweeps=*/tokens.count + (last < kept));
    const auto after = [&](int token) -> Strip& { return token < kept ? strip : spare; };
    recurrence.Sweep</*kUpdate=*/false, /*kRecall=*/true>(0, strip, strip);
    for (int t = 1; t <= last; ++t) recurrence.Sweep<true, true>(t, after(t - 2), after(t - 1));
    if (last < kept) recurrence.Sweep<true, false>(last + 1, strip, strip);
  }

 private:
  Recurrence(Tokens& tokens, int column, const Strip& upcoming, int sweeps)
      : tokens_(tokens),
        column_(column),
        fetch_(reinterpret_cast<const std::byte*>(upcoming)),
        fetch_step_(DivideUp(kCacheLine, sweeps)) {}

  // Makes the update of token t - 1, and recalls from the result what token t needs.
  template <bool kUpdate, bool kRecall>
  HWY_INLINE void Sweep(int t, const Strip& from, Strip& to) {
    const Floats decay = Splat(kUpdate ? tokens_.decay[t - 1] : 1);
    StripRow by_key, by_query;
    HWY_UNROLL(2) for (int i = 0; i < kStripVectors; ++i) by_key[i] = by_query[i] = Splat(0);
    for (int key = 0; key < kSize; ++key) {
      const Floats written = Splat(kUpdate ? tokens_.k[t - 1][key] : 0);
      const Floats k = Splat(kRecall ? tokens_.k[t][key] : 0), q = Splat(kRecall ? tokens_.q[t][key] : 0);
      HWY_UNROLL(2) for (int i = 0; i < kStripVectors; ++i) {
        if (i * sizeof(Floats) % kCacheLine == 0) {
          __builtin_prefetch(fetch_);
          fetch_ += fetch_step_;
        }
        Floats value = Get(from[key] + i * kLanes);
        if (kUpdate) {
          value = hn::MulAdd(written, delta_[i], decay * value);
          Put(value, to[key] + i * kLanes);
        }
        by_key[i] = hn::MulAdd(k, value, by_key[i]);
        by_query[i] = hn::MulAdd(q, value, by_query[i]);
      }
    }
    if (kRecall) Answer(t, by_key, by_query);
  }

  HWY_INLINE void Answer(int t, const StripRow& by_key, const StripRow& by_query) {
    const Floats decay = Splat(tokens_.decay[t]), overlap = Splat(Dot(tokens_.q[t], tokens_.k[t], kSize));
    HWY_UNROLL(2) for (int i = 0; i < kStripVectors; ++i) {
      const int column = column_ + i * kLanes;
      delta_[i] = Splat(tokens_.beta[t]) * hn::NegMulAdd(decay, by_key[i], Get(tokens_.v[t] + column));
      Put(hn::MulAdd(overlap, delta_[i], decay * by_query[i]), tokens_.o[t] + column);
    }
  }

  Tokens& tokens_;
  int column_;
  const std::byte* fetch_;
  int fetch_step_;
  StripRow delta_;  // of the last token answered
};

// Tasks go head by head, so that the sequences share the convolution's weights.
Head HeadOf(const GatedDelta& op, int task) {
  return {op, op.batch.segments[task % op.batch.sequences], task / op.batch.sequences};
}

// `next_task` is `task` if none follows.
void Decode(const GatedDelta& op, int task, int next_task, Scratch& scratch) {
  const Head head = HeadOf(op, task), next_head = HeadOf(op, next_task);
  const Segment& segment = head.segment();
  if (next_task != task && next_task % op.batch.sequences == 0) next_head.PrefetchTaps();
  Tokens& tokens = *scratch.Take<Tokens>(1);
  Strip& spare = *scratch.Take<Strip>(1);
  Strip* matrix = segment.commit_position > 0 ? head.Matrix(head.pages()) : scratch.Take<Strip>(kStrips);
  if (segment.state_position == 0) std::memset(matrix, 0, kStateBlockBytes);

  // The tokens that are not kept all fall in the last chunk.
  static_assert(kRingTokens <= kChunk);
  for (int first = segment.state_position; first < head.end(); first += tokens.count) {
    const int kept = segment.commit_position - first, left = head.end() - first;
    head.Read(first, left <= kChunk ? left : std::min(kept, kChunk), tokens);
    if (next_task != task) next_head.PrefetchInputs();
    for (int i = 0; i < kStrips; ++i) {
      const Strip& upcoming = i + 1 < kStrips     ? matrix[i + 1]
                              : next_task != task ? *next_head.Matrix(next_head.pages())
                                                  : matrix[i];
      Recurrence::Run(tokens, kept, i * kStripWidth, matrix[i], spare, upcoming);
    }
    head.Write(first, tokens);
  }
  head.KeepInputs(head.pages(), segment.commit_position, head.end());
}

}  // namespace
}  // namespace mekong::kernels::cpu::HWY_NAMESPACE::gdn
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::kernels::cpu {

HWY_EXPORT_T(kDecode, gdn::Decode);

void RunDecode(const GatedDelta& op, Context& context) {
  const int tasks = op.batch.sequences * op.heads.heads;
  context.ParallelFor(tasks, [&](int task, Scratch& scratch) {
    HWY_DYNAMIC_DISPATCH_T(kDecode)(op, task, context.LikelyNext(task, tasks), scratch);
  });
}

}  // namespace mekong::kernels::cpu
#endif
