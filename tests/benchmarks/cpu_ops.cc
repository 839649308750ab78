// Times each CPU op at the shapes of Qwen3.5-0.8B, and the experts of Qwen3.5-35B-A3B. Every op is run over
// many layers' worth of weights or cache, so that they come from memory as they do in a step.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/str_format.h"
#include "kernels/cpu/device.h"
#include "tests/benchmarks/expert_counter.h"
#include "tests/benchmarks/limits.h"
#include "tests/kernels/random_rows.h"

namespace mekong::benchmarks {
namespace {

using namespace kernels;

constexpr int64_t kColdBytes = 512 << 20;

Phase PhaseOf(int rows) { return rows >= 256 ? Phase::kPrefill : Phase::kDecode; }

Work ProductWork(WeightFormat format, double bytes, double operations) {
  return format.integer() ? Work{.bytes = bytes, .int8_ops = operations} : Work{bytes, operations};
}

// Owns the memory of a group of rows of the table.
class Bench {
 public:
  void Linears(const char* name, const WeightShape& shape) {
    std::vector<Weight> weights;
    for (const int rows : {1, 4, 16, 64, 512}) {
      const std::string row_name =
          absl::StrFormat("Linear %s %s x %d rows", name, FormatName(shape.format), rows);
      if (!Wanted(row_name)) continue;
      while (weights.size() * device_->WeightBytes(shape) < kColdBytes)
        weights.push_back(RandomWeight(shape));
      Linear op = {PhaseOf(rows), Random<Bf16>(rows, shape.columns), {}, Random<Bf16>(rows, shape.outputs())};
      Time(row_name, weights.size(), rows,
           ProductWork(shape.format, device_->WeightBytes(shape), 2.0 * rows * shape.rows * shape.columns),
           [&](int i) {
             op.weight = weights[i];
             device_->Run(op);
           });
    }
  }

  void Mixtures(WeightFormat format) {
    constexpr int kHidden = 2048, kWidth = 512, kExperts = 256, kPerToken = 8;
    Experts op = {.per_token = kPerToken, .renormalize = true};
    for (const int rows : {1, 4, 16, 512, 2048}) {
      const std::string name = absl::StrFormat("Experts %s x %d rows", FormatName(format), rows);
      if (!Wanted(name)) continue;
      if (op.up.data == nullptr) {
        op.up = RandomWeight({2 * kWidth, kHidden, kExperts, true, format});
        op.down = RandomWeight({kHidden, kWidth, kExperts, false, format});
        op.shared_up = RandomWeight({2 * kWidth, kHidden, 1, true, format});
        op.shared_down = RandomWeight({kHidden, kWidth, 1, false, format});
      }
      const int runs = DivideUp(16, rows);
      const Matrix<float> router = Random<float>(runs * rows, kExperts + 1);
      double experts_read = 0;
      for (int run = 0; run < runs; ++run)
        experts_read += CountChosen(router.Rows(run * rows, rows), kPerToken);
      const double expert_bytes =
          device_->WeightBytes(op.shared_up.shape) + device_->WeightBytes(op.shared_down.shape);
      op.phase = PhaseOf(rows);
      op.in = Random<Bf16>(rows, kHidden);
      op.out = Random<Bf16>(rows, kHidden);
      Time(name, runs, rows,
           ProductWork(format, (experts_read / runs + 1) * expert_bytes,
                       6.0 * rows * (kPerToken + 1) * kHidden * kWidth),
           [&](int run) {
             op.router = router.Rows(run * rows, rows);
             device_->Run(op);
           });
    }
  }

  void AddNorms(int rows) {
    constexpr int kHidden = 1024;
    const AddNorm op = {.partial = Random<Bf16>(rows, kHidden),
                        .residual = Random<float>(rows, kHidden),
                        .weight = Random<float>(1, kHidden).data,
                        .epsilon = 1e-6f,
                        .out = Random<Bf16>(rows, kHidden)};
    const std::string name = absl::StrFormat("AddNorm, %d rows", rows);
    if (Wanted(name)) Time(name, 100, rows, {6.0 * rows * kHidden}, [&](int) { device_->Run(op); });
  }

  void Attentions(int sequences, int rows_each, int position) {
    constexpr int kHeads = 8, kKvHeads = 2, kSize = 256;
    const std::string name = absl::StrFormat("Attention, %d x %d rows at %d", sequences, rows_each, position);
    if (!Wanted(name)) return;
    const int rows = sequences * rows_each, end = position + rows_each;
    const double bytes = 4.0 * sequences * end * kKvHeads * kSize;
    const int layers = rows_each > 64 ? 6 : DivideUp<int64_t>(kColdBytes, bytes);
    Attention op = {.batch = MakeBatch(sequences, rows_each, position),
                    .cache = MakeCache({.kv_heads = layers * kKvHeads, .head_size = kSize}, sequences,
                                       DivideUp(end, kPageTokens)),
                    .heads = {kHeads, kKvHeads, kHeads / kKvHeads},
                    .qkv = Random<Bf16>(rows, 2 * (kHeads + kKvHeads) * kSize),
                    .gated = true,
                    .q_norm = Random<float>(1, kSize).data,
                    .k_norm = Random<float>(1, kSize).data,
                    .epsilon = 1e-6f,
                    .rotation = Random<float>(rows, 64),
                    .out = Random<Bf16>(rows, kHeads * kSize)};
    Time(name, layers, rows, {bytes, 4.0 * rows * (position + (rows_each + 1) / 2.0) * kHeads * kSize},
         [&](int layer) {
           op.layer = layer;
           device_->Run(op);
         });
  }

  void GatedDeltas(int sequences, int rows_each) {
    constexpr int kHeads = 16, kChannels = 3 * kHeads * kGdnHeadSize;
    const std::string name = absl::StrFormat("GatedDelta, %d x %d rows", sequences, rows_each);
    if (!Wanted(name)) return;
    const int rows = sequences * rows_each;
    const int64_t bytes = sequences * kHeads * kStateBlockBytes;
    const int layers = rows_each > 64 ? 18 : DivideUp(kColdBytes, bytes);
    const CacheLayout layout = {.kv_heads = 12, .head_size = 256, .value_heads = layers * kHeads};
    GatedDelta op = {.batch = MakeBatch(sequences, rows_each, kPageTokens),
                     .cache = MakeCache(layout, sequences, layout.StatePages()),
                     .heads = {kHeads, kHeads},
                     .in = Random<Bf16>(rows, kChannels + kHeads * kGdnHeadSize + 64),
                     .conv = Random<float>(kConvTaps, kChannels).data,
                     .a_log = Random<float>(1, kHeads).data,
                     .dt_bias = Random<float>(1, kHeads).data,
                     .norm = Random<float>(1, kGdnHeadSize).data,
                     .epsilon = 1e-6f,
                     .out = Random<Bf16>(rows, kHeads * kGdnHeadSize)};
    // Three products with the state. They are fp32, which at best has half of bf16's rate.
    Time(name, layers, rows, {1.0 * bytes, 6.0 * rows * kHeads * kGdnHeadSize * kGdnHeadSize},
         [&](int layer) {
           op.layer = layer;
           device_->Run(op);
         });
  }

 private:
  // Takes turns among run(0) to run(runs - 1), each of which does `work`. Short ones are timed together.
  static void Time(const std::string& name, int runs, int rows, Work work, absl::FunctionRef<void(int)> run) {
    work.tokens = rows;
    work.times = PhaseOf(rows) == Phase::kPrefill ? 1 : runs;
    int next = 0;
    Report(name, work, [&] {
      for (int i = 0; i < work.times; ++i) run(next++ % runs);
    });
  }

  template <class T>
  T* Allocate(int64_t count) {
    return reinterpret_cast<T*>(buffers_.emplace_back(device_->Allocate(count * sizeof(T)).value()).get());
  }

  template <class T>
  Matrix<T> Random(int rows, int columns) {
    T* data = Allocate<T>(int64_t{rows} * columns);
    std::uniform_real_distribution<float> uniform(-1, 1);
    std::generate_n(data, int64_t{rows} * columns, [&] {
      if constexpr (std::is_same_v<T, Bf16>)
        return ToBf16(uniform(random_));
      else
        return uniform(random_);
    });
    return {data, rows, columns, columns};
  }

  // The same 64 rows again and again.
  Weight RandomWeight(const WeightShape& shape) {
    constexpr int kRows = 64;
    const Weight weight = {shape, Allocate<std::byte>(device_->WeightBytes(shape))};
    const RandomRows rows(shape.format, kRows, shape.columns, random_);
    // In FP8, normal numbers with the largest code at four deviations have one denormal code in 9,000.
    std::vector<uint8_t> fp8(kRows * shape.columns);
    std::ranges::generate(fp8, [&] { return random_() % 9000 == 0 ? 1 : 8 + random_() % 119; });
    for (int matrix = 0; matrix < shape.count; ++matrix) {
      for (int row = 0; row < shape.rows; row += kRows) {
        WeightRows piece = rows.For({matrix, row, std::min(kRows, shape.rows - row)});
        if (shape.format == kFp8Format) piece.values = fp8.data();
        device_->Pack(weight, piece);
      }
    }
    return weight;
  }

  Batch MakeBatch(int sequences, int rows_each, int position) {
    auto* segments = Allocate<Segment>(sequences);
    auto* segment_of_row = Allocate<int32_t>(sequences * rows_each);
    for (int i = 0; i < sequences; ++i) {
      segments[i] = {i, i * rows_each, rows_each, position, position, position + rows_each};
      std::fill_n(segment_of_row + i * rows_each, rows_each, i);
    }
    return {PhaseOf(rows_each), sequences * rows_each, sequences, rows_each, segments, segment_of_row};
  }

  Cache MakeCache(const CacheLayout& layout, int sequences, int pages_each) {
    const int64_t pages = sequences * pages_each;
    const Matrix<int32_t> table = {Allocate<int32_t>(pages), sequences, pages_each, pages_each};
    std::iota(table.data, table.data + pages, 0);
    auto* pool = Allocate<std::byte>(pages * layout.PageBytes());
    std::memset(pool, 0x3c, pages * layout.PageBytes());  // about 0.01, as bf16 or as fp32
    return {layout, pool, table, table};
  }

  std::unique_ptr<Device> device_ = cpu::MakeDevice(absl::GetFlag(FLAGS_threads));
  std::vector<Buffer> buffers_;
  std::mt19937 random_;
};

void Main() {
  std::vector formats = {kBf16Format, kFp8Format};
  std::ranges::copy(kIntegerFormats, std::back_inserter(formats));
  for (const WeightFormat format : formats) {
    Bench().Linears("up", {.rows = 7168, .columns = 1024, .swiglu = true, .format = format});
    Bench().Linears("down", {.rows = 1024, .columns = 3584, .format = format});
    Bench().Mixtures(format);
  }
  Bench().Linears("GDN", {.rows = 8224, .columns = 1024});
  Bench().AddNorms(512);
  Bench().Attentions(1, 1, 512);
  Bench().Attentions(1, 1, 32768);
  Bench().Attentions(1, 4, 32768);
  Bench().Attentions(16, 1, 512);
  Bench().Attentions(1, 512, 0);
  Bench().Attentions(1, 512, 3584);
  Bench().GatedDeltas(1, 1);
  Bench().GatedDeltas(1, 4);
  Bench().GatedDeltas(16, 1);
  Bench().GatedDeltas(1, 512);
}

}  // namespace
}  // namespace mekong::benchmarks

int main(int argc, char** argv) {
  mekong::benchmarks::Start(argc, argv);
  mekong::benchmarks::Main();
}
