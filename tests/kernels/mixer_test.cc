#include "tests/kernels/mixer_test.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace mekong::kernels {

Rows Slice(const Rows& rows, int first, int count) {
  return {rows.begin() + first, rows.begin() + first + count};
}

void Append(Rows& rows, const Rows& more) { rows.insert(rows.end(), more.begin(), more.end()); }

std::vector<float> Flatten(const Rows& rows) {
  std::vector<float> values;
  for (const auto& row : rows) values.insert(values.end(), row.begin(), row.end());
  return values;
}

double WorstHeadError(const Rows& actual, const Rows& expected, int head_size) {
  const std::vector<float> got = Flatten(actual), wanted = Flatten(expected);
  if (got.size() != wanted.size()) return INFINITY;
  const double typical =
      std::inner_product(wanted.begin(), wanted.end(), wanted.begin(), 1e-30) / wanted.size() * head_size;
  double worst = 0;
  for (size_t first = 0; first < wanted.size(); first += head_size) {
    double error = 0, size = 0;
    for (size_t i = first; i < first + head_size; ++i) {
      error += std::pow(got[i] - wanted[i], 2);
      size += std::pow(wanted[i], 2);
    }
    if (!std::isfinite(error)) return INFINITY;
    worst = std::max(worst, std::sqrt(error / std::max(size, typical)));
  }
  return worst;
}

void PrintTo(Phase phase, std::ostream* out) { *out << (phase == Phase::kPrefill ? "Prefill" : "Decode"); }

void PrintTo(const HeadMap& heads, std::ostream* out) {
  *out << heads.heads << " heads in groups of " << heads.group << " from " << heads.offset;
}

Rows MixerTest::RandomRows(int rows, int columns) {
  Rows values(rows);
  for (auto& row : values) row = ToFloats(NormalBf16(columns));
  return values;
}

Cache MixerTest::MakeCache(const CacheLayout& layout, int slots, int tokens) {
  const int kv_pages = DivideUp(tokens, kPageTokens), state_pages = layout.StatePages();
  std::vector<int32_t> pages(slots * (kv_pages + state_pages));
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, random());
  const Matrix<int32_t> table = Upload(pages, slots, kv_pages + state_pages);
  return {.layout = layout,
          .pool = Poisoned<std::byte>(pages.size() * layout.PageBytes()),
          .kv_pages = table.Columns(0, kv_pages),
          .state_pages = table.Columns(kv_pages, state_pages)};
}

Batch MixerTest::MakeBatch(Phase phase, const std::vector<Piece>& pieces) {
  Batch batch{.phase = phase};
  std::vector<Segment> segments;
  std::vector<int32_t> segment_of_row;
  for (const Piece& piece : pieces) {
    segments.push_back(
        {piece.slot, batch.rows, piece.rows, piece.position, piece.state_position, piece.commit_position});
    segment_of_row.insert(segment_of_row.end(), piece.rows, batch.sequences++);
    batch.rows += piece.rows;
    batch.longest = std::max(batch.longest, piece.rows);
  }
  batch.segments = Upload(segments);
  batch.segment_of_row = Upload(segment_of_row);
  return batch;
}

Matrix<Bf16> MixerTest::Inputs(const std::vector<Piece>& pieces) {
  Rows rows;
  for (const Piece& piece : pieces) Append(rows, Slice(*piece.sequence, piece.position, piece.rows));
  return Upload(ToBf16s(Flatten(rows)), rows.size(), rows[0].size());
}

std::vector<Rows> MixerTest::Outputs(Matrix<Bf16> out, const std::vector<Piece>& pieces) {
  EXPECT_TRUE(GapsArePoison(out));
  const std::vector<float> values = ToFloats(Download(out));
  std::vector<Rows> outputs;
  auto next = values.begin();
  for (const Piece& piece : pieces) {
    Rows& rows = outputs.emplace_back();
    for (int i = 0; i < piece.rows; ++i, next += out.columns) rows.emplace_back(next, next + out.columns);
  }
  return outputs;
}

void MixerTest::ProjectInputs(int columns) {
  const WeightShape shape = {.rows = columns, .columns = RoundUp(columns, 64)};
  std::vector<Bf16> values(shape.rows * shape.columns);
  for (int i = 0; i < columns; ++i) values[i * shape.columns + i] = ToBf16(1);
  identity_ = {shape, Upload(std::vector<std::byte>(device().WeightBytes(shape)))};
  device().Pack(identity_, {.rows = columns, .values = values.data()});
}

void MixerTest::RunMixer(const Op& op, Matrix<const Bf16> in) {
  if (identity_.data == nullptr || in.rows > 8) return RunOp(op);
  const int padded = identity_.shape.columns;
  const Matrix<Bf16> source = Upload(std::vector<Bf16>(in.rows * padded), in.rows, padded);
  const Matrix<Bf16> target = {const_cast<Bf16*>(in.data), in.rows, in.columns, in.stride};
  const Bf16* poison = Poisoned<Bf16>(in.columns);
  for (int row = 0; row < in.rows; ++row) {
    device().Copy(source[row], in[row], in.columns * sizeof(Bf16));
    device().Copy(target[row], poison, in.columns * sizeof(Bf16));
  }
  const auto both = [&] {
    device().Run(Linear{Phase::kDecode, source, identity_, target});
    device().Run(op);
  };
  ASSERT_TRUE(device().ReserveScratch(both).ok());
  both();
}

}  // namespace mekong::kernels
