// A page holds a head's keys as one panel [head_size, 64 keys], then its values as a panel [64 keys, 64] for
// each 64 dimensions. Keys are attended to in spans of fixed positions, whose results are folded in order. So
// the bits are the same whether one thread takes all the spans of many queries, as in prefill, or many
// threads take one span each of a few, as in decode.
#include "kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <vector>

#include "kernels/cpu/panel.h"
#include "kernels/cpu/run.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE {
namespace {

static_assert(kPageTokens == kPanelWidth);
constexpr int kSpanKeys = 4 * kPageTokens;
constexpr int kQueriesPerBlock = 16 * kTileRows;
constexpr int kMostRowsToSplit = 8;
constexpr int kTasksPerThread = 16;

// Consecutive rows of a segment, and one KV head. Its queries are numbered row by row, then head by head.
struct Block {
  int slot;
  int first_row;
  int rows;
  int position;
  int kv_head;
  int first_head = 0;  // of the query heads that read the KV head
  int heads = 0;
  int keys = 0;  // that its last row sees

  int queries() const { return rows * heads; }
  int spans() const { return DivideUp(keys, kSpanKeys); }
};

// Softmax attention over some of the keys, not yet divided by its total.
struct Partial {
  Matrix<float> values;  // [queries, head_size]; past a short head's columns they mean nothing
  float* peaks;          // the largest score, which the weights are relative to
  float* totals;         // of the weights; 0 if no key was seen
};

Partial TakePartial(const Attention& op, const Block& block, Scratch& scratch) {
  return {scratch.Take<float>(block.queries(), op.cache.layout.head_size),
          scratch.Take<float>(block.queries()), scratch.Take<float>(block.queries())};
}

Bf16* Keys(const Attention& op, const Block& block, int position) {
  return op.cache.Kv(op.cache.kv_pages[block.slot][position / kPageTokens],
                     op.layer * op.heads.shared_heads + block.kv_head);
}

Bf16* Values(const Attention& op, const Block& block, int position) {
  return Keys(op, block, position) + kPageTokens * op.cache.layout.head_size;
}

// `work` has room for a head.
void NormAndRotate(const Attention& op, int row, int column, const float* norm, float* work, Bf16* to) {
  const int size = op.HeadColumns(), pairs = op.rotation.columns / 2;
  Convert(op.qkv[row] + column, size, work);
  if (norm != nullptr) RmsNorm(work, size, norm, op.epsilon, work);
  for (int i = 0; i < pairs; i += kLanes) {
    const Floats cos = Get(op.rotation[row] + i), sin = Get(op.rotation[row] + pairs + i);
    const Floats x = Get(work + i), y = Get(work + pairs + i);
    Put(hn::NegMulAdd(y, sin, x * cos), work + i);
    Put(hn::MulAdd(x, sin, y * cos), work + pairs + i);
  }
  Convert(work, size, to);
}

// Products take keys in pairs, and a weight of zero would not cancel a NaN. So a value that starts a pair
// clears its partner, and so does one that follows a hidden key.
void StoreValue(const Bf16* value, int size, int token, bool keep_partner, Bf16* panels) {
  constexpr hn::Rebind<uint16_t, hn::ScalableTag<uint32_t>> kU16;
  for (int i = 0; i < size; i += kLanes) {
    auto* to = reinterpret_cast<uint32_t*>(panels + i / kPanelWidth * kPanelWidth * kPageTokens +
                                           PanelIndex(token / 2 * 2, i % kPanelWidth));
    auto pairs = hn::PromoteTo(kU32, hn::LoadU(kU16, reinterpret_cast<const uint16_t*>(value + i)));
    if (token % 2 == 1) pairs = hn::ShiftLeft<16>(pairs);
    if (keep_partner) pairs = hn::OrAnd(pairs, hn::Load(kU32, to), hn::Set(kU32, 0xffff));
    hn::Store(pairs, kU32, to);
  }
}

// The block's rows lie in one page.
void Append(const Attention& op, const Block& block, Scratch& scratch) {
  const int size = op.HeadColumns();
  const int key_column = (op.heads.heads * (op.gated ? 2 : 1) + block.kv_head) * size;
  const int value_column = key_column + op.heads.shared_heads * size;
  float* work = scratch.Take<float>(size);
  Bf16* key = scratch.Take<Bf16>(size);
  Bf16* keys = Keys(op, block, block.position);
  Bf16* values = Values(op, block, block.position);
  for (int i = 0; i < block.rows; ++i) {
    const int row = block.first_row + i, position = block.position + i, token = position % kPageTokens;
    NormAndRotate(op, row, key_column, op.k_norm, work, key);
    for (int d = 0; d < size; d += 2) std::memcpy(keys + PanelIndex(d, token), key + d, 2 * sizeof(Bf16));
    StoreValue(op.qkv[row] + value_column, size, token, token % 2 == 1 && position > op.first_key, values);
  }
}

Matrix<Bf16> MakeQueries(const Attention& op, const Block& block, Scratch& scratch) {
  const int size = op.HeadColumns();
  const Matrix<Bf16> queries = scratch.Take<Bf16>(block.queries(), size);
  float* work = scratch.Take<float>(size);
  for (int i = 0; i < queries.rows; ++i) {
    NormAndRotate(op, block.first_row + i / block.heads, (block.first_head + i % block.heads) * size,
                  op.q_norm, work, queries[i]);
  }
  return queries;
}

// Turns one query's scores of keys `first` to `end` of a span into weights; the other keys get zero.
void Weigh(float* scores, int first, int end, float scale, Bf16* weights, float& peak, float& total) {
  const int padded = first < end ? RoundUp(end, kLanes) : 0;
  std::fill(weights + padded, weights + kSpanKeys, Bf16{});
  peak = -INFINITY;
  total = 0;
  if (padded == 0) return;
  std::fill(scores, scores + first, -INFINITY);
  std::fill(scores + end, scores + padded, -INFINITY);

  Floats largest = Splat(-INFINITY), sum = Splat(0);
  for (int i = 0; i < padded; i += kLanes) largest = hn::Max(largest, Get(scores + i));
  largest = hn::MaxOfLanes(kF32, largest);
  for (int i = 0; i < padded; i += kLanes) {
    const Floats weight = hn::FastExpMinusOrZero(kF32, (Get(scores + i) - largest) * Splat(scale));
    sum += weight;
    Put(weight, weights + i);
  }
  peak = hn::GetLane(largest) * scale;
  total = hn::ReduceSum(kF32, sum);
}

// Attends for the queries of one block. `afterwards` is what the thread will read once it has seen the last
// key.
class Attender {
 public:
  Attender(const Attention& op, const Block& block, const Bf16* afterwards, Scratch& scratch)
      : op_(op),
        block_(block),
        size_(op.cache.layout.head_size),
        afterwards_(afterwards),
        queries_(MakeQueries(op, block, scratch)),
        scores_(scratch.Take<float>(block.queries(), kSpanKeys)),
        weights_(scratch.Take<Bf16>(block.queries(), kSpanKeys)) {}

  void Attend(int span, const Partial& to) const {
    const int first = span * kSpanKeys, end = std::min(first + kSpanKeys, block_.keys);
    ScoreKeys(first, end);
    const float scale = 1 / std::sqrt(static_cast<float>(size_));
    for (int i = 0; i < queries_.rows; ++i) {
      const int last = std::min(op_.KeysEnd(block_.position + i / block_.heads), end);
      Weigh(scores_[i], std::max(op_.first_key - first, 0), last - first, scale, weights_[i], to.peaks[i],
            to.totals[i]);
    }
    SumValues(first, end, to.values);
  }

 private:
  // A page's keys, or its values.
  Upcoming Half(const Bf16* data) const { return {data, op_.cache.layout.KvHeadBytes() / 2}; }

  void ScoreKeys(int first, int end) const {
    for (int key = first; key < end; key += kPageTokens) {
      const int after = key + kPageTokens;
      MultiplyPanel({.in = queries_,
                     .panel = Keys(op_, block_, key),
                     .sums = scores_.Columns(key - first, kPageTokens),
                     .upcoming = Half(after < end ? Keys(op_, block_, after) : Values(op_, block_, first))});
    }
  }

  void SumValues(int first, int end, Matrix<float> sums) const {
    for (int key = first; key < end; key += kPageTokens) {
      const int after = key + kPageTokens, count = RoundUp(std::min(kPageTokens, end - key), 2);
      const Bf16* values = Values(op_, block_, key);
      const Bf16* next = after < end           ? Values(op_, block_, after)
                         : after < block_.keys ? Keys(op_, block_, after)
                                               : afterwards_;
      for (int d = 0; d < size_; d += kPanelWidth) {
        MultiplyPanel({.in = weights_.Columns(key - first, count),
                       .panel = values + d * kPageTokens,
                       .sums = sums.Columns(d, kPanelWidth),
                       .accumulate = key > first,
                       .upcoming = Half(next).Part(d, kPanelWidth, size_)});
      }
    }
  }

  const Attention& op_;
  const Block& block_;
  int size_;
  const Bf16* afterwards_;
  Matrix<Bf16> queries_;
  Matrix<float> scores_;
  Matrix<Bf16> weights_;
};

void Fold(const Partial& next, const Partial& sum) {
  for (int i = 0; i < sum.values.rows; ++i) {
    if (next.totals[i] == 0) continue;
    const float peak = std::max(sum.peaks[i], next.peaks[i]);
    const float old_share = std::exp(sum.peaks[i] - peak), new_share = std::exp(next.peaks[i] - peak);
    sum.peaks[i] = peak;
    sum.totals[i] = sum.totals[i] * old_share + next.totals[i] * new_share;
    float* values = sum.values[i];
    const float* added = next.values[i];
    for (int d = 0; d < sum.values.columns; d += kLanes) {
      Put(hn::MulAdd(Get(added + d), Splat(new_share), Get(values + d) * Splat(old_share)), values + d);
    }
  }
}

void WriteOut(const Attention& op, const Block& block, const Partial& sum) {
  const int size = op.HeadColumns();
  for (int i = 0; i < block.queries(); ++i) {
    const int row = block.first_row + i / block.heads, column = (block.first_head + i % block.heads) * size;
    Bf16* out = op.out[row] + column;
    if (sum.totals[i] == 0) {
      std::fill_n(out, size, Bf16{});
      continue;
    }
    const Bf16* gates = op.qkv[row] + op.heads.heads * size + column;
    const Floats factor = Splat(1 / sum.totals[i]);
    for (int d = 0; d < size; d += kLanes) {
      const Floats value = Get(sum.values[i] + d) * factor;
      Put(op.gated ? Gated(value, Get(gates + d)) : value, out + d);
    }
  }
}

void AttendWhole(const Attention& op, const Block& block, const Attender& attender, Scratch& scratch) {
  const Partial sum = TakePartial(op, block, scratch), next = TakePartial(op, block, scratch);
  attender.Attend(0, sum);
  for (int span = 1; span < block.spans(); ++span) {
    attender.Attend(span, next);
    Fold(next, sum);
  }
  WriteOut(op, block, sum);
}

// Cuts each segment, for each KV head, at the positions that are multiples of rows_of(block).
template <class RowsOf>
std::vector<Block> Cut(const Attention& op, RowsOf rows_of) {
  std::vector<Block> blocks;
  for (const Segment& segment : std::span(op.batch.segments, op.batch.sequences)) {
    Block block = {.slot = segment.slot};
    for (; block.kv_head < op.heads.shared_heads; ++block.kv_head, block.first_head += block.heads) {
      block.heads =
          std::min((block.kv_head + 1) * op.heads.group - op.heads.offset, op.heads.heads) - block.first_head;
      if (block.heads <= 0) break;
      const int most = rows_of(segment, block.heads);
      for (int done = 0; done < segment.rows; done += block.rows) {
        block.first_row = segment.first_row + done;
        block.position = segment.position + done;
        block.rows = std::min(most - block.position % most, segment.rows - done);
        block.keys = op.KeysEnd(block.position + block.rows - 1);
        blocks.push_back(block);
      }
    }
  }
  return blocks;
}

// A whole block, or some spans of one whose results are folded later.
struct Task {
  const Block* block;
  int first_span = 0;
  std::span<Partial> partials;  // one for each span; none for a whole block
};

// Splits blocks of a few rows when there are too few of them to keep all threads busy.
std::vector<Task> Plan(const Attention& op, std::span<const Block> blocks, Context& context) {
  const int tasks_each = DivideUp<int>(kTasksPerThread * context.threads(), std::max<int>(blocks.size(), 1));
  std::vector<Task> tasks;
  for (const Block& block : blocks) {
    const int spans = block.spans(), spans_each = DivideUp(spans, tasks_each);
    if (block.rows > kMostRowsToSplit || spans_each == spans) {
      tasks.push_back({&block});
      continue;
    }
    const std::span partials(context.shared().Take<Partial>(spans), spans);
    for (Partial& partial : partials) partial = TakePartial(op, block, context.shared());
    for (int first = 0; first < spans; first += spans_each) {
      tasks.push_back({&block, first, partials.subspan(first, std::min(spans_each, spans - first))});
    }
  }
  return tasks;
}

void RunAttention(const Attention& op, Context& context) {
  if (op.all_keys == 0) {
    const std::vector<Block> pages = Cut(op, [](const Segment&, int) { return kPageTokens; });
    context.ParallelFor(pages.size(),
                        [&](int64_t i, Scratch& scratch) HWY_ATTR { Append(op, pages[i], scratch); });
  }
  if (op.out.data == nullptr) return;

  const std::vector<Block> blocks = Cut(op, [](const Segment& segment, int heads) {
    return segment.rows <= kMostRowsToSplit ? segment.position + segment.rows
                                            : DivideUp(kQueriesPerBlock, heads);
  });
  std::vector<Task> tasks = Plan(op, blocks, context);
  context.ParallelFor(tasks.size(), [&](int64_t i, Scratch& scratch) HWY_ATTR {
    const Task &task = tasks[i], &next = tasks[context.LikelyNext(i, tasks.size())];
    const Attender attender(op, *task.block, Keys(op, *next.block, next.first_span * kSpanKeys), scratch);
    if (task.partials.empty()) return AttendWhole(op, *task.block, attender, scratch);
    for (int j = 0; j < task.partials.size(); ++j) attender.Attend(task.first_span + j, task.partials[j]);
  });

  std::erase_if(tasks, [](const Task& task) { return task.partials.empty() || task.first_span > 0; });
  context.ParallelFor(tasks.size(), [&](int64_t i, Scratch&) HWY_ATTR {
    const Partial* partials = tasks[i].partials.data();
    for (int span = 1; span < tasks[i].block->spans(); ++span) Fold(partials[span], partials[0]);
    WriteOut(op, *tasks[i].block, partials[0]);
  });
}

}  // namespace
}  // namespace mekong::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::kernels::cpu {

HWY_EXPORT(RunAttention);

void Run(const Attention& op, Context& context) { HWY_DYNAMIC_DISPATCH(RunAttention)(op, context); }

}  // namespace mekong::kernels::cpu
#endif
