#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "tests/kernels/op_test.h"

namespace mekong::kernels {
namespace {

constexpr float kRounding = 0x1p-8f + 1e-5f;

using VisionTest = OpTest;

// The rows lie far from zero, where a variance taken in one pass would lose its digits.
TEST_F(VisionTest, AddLayerNormMatchesReference) {
  constexpr int kRows = 11;
  constexpr float kEpsilon = 0.1f;
  for (const int columns : {64, 768, 1152, kMaxLayerNormColumns}) {
    const std::vector<Bf16> update = NormalBf16(kRows * columns);
    const std::vector<float> update_bias = Normal(columns), weight = Normal(columns), bias = Normal(columns);
    std::vector<float> residual = Normal(kRows * columns, 1, 200), expected;
    const AddLayerNorm op = {Upload(update, kRows, columns),
                             Upload(update_bias),
                             Upload(residual, kRows, columns),
                             Upload(weight),
                             Upload(bias),
                             kEpsilon,
                             Poisoned<Bf16>(kRows, columns)};
    RunOp(op);

    for (int i = 0; i < kRows * columns; ++i) residual[i] += ToFloat(update[i]) + update_bias[i % columns];
    for (int row = 0; row < kRows; ++row) {
      const float* x = &residual[row * columns];
      const double mean = std::accumulate(x, x + columns, 0.0) / columns;
      double variance = 0;
      for (int i = 0; i < columns; ++i) variance += std::pow(x[i] - mean, 2) / columns;
      for (int i = 0; i < columns; ++i) {
        expected.push_back((x[i] - mean) / std::sqrt(variance + kEpsilon) * weight[i] + bias[i]);
      }
    }
    EXPECT_TRUE(AllNear(Download(op.residual), residual, 0, 0)) << columns;
    EXPECT_TRUE(AllNear(ToFloats(Download(op.out)), expected, 5e-4f, kRounding)) << columns;
    EXPECT_TRUE(GapsArePoison(op.residual));
    EXPECT_TRUE(GapsArePoison(op.out));
  }
}

double Apply(Gelu gelu, double x) {
  if (gelu == Gelu::kNone) return x;
  if (gelu == Gelu::kErf) return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

// Near -3 the two forms of GELU differ by a tenth, so neither passes for the other.
TEST_F(VisionTest, AddBiasMatchesEachGelu) {
  constexpr int kRows = 19, kColumns = 320;
  std::vector<Bf16> values = NormalBf16(kRows * kColumns, 3);
  values[0] = ToBf16(-1e4f);
  values[1] = ToBf16(1e4f);
  const std::vector<float> bias = Normal(kColumns);
  for (const Gelu gelu : {Gelu::kNone, Gelu::kTanh, Gelu::kErf}) {
    const AddBias op = {Upload(values, kRows, kColumns), Upload(bias), gelu};
    RunOp(op);
    std::vector<float> expected(values.size());
    for (size_t i = 0; i < values.size(); ++i)
      expected[i] = Apply(gelu, ToFloat(values[i]) + bias[i % kColumns]);
    EXPECT_TRUE(AllNear(ToFloats(Download(op.values)), expected, 1e-6f, kRounding + 1e-4f));
    EXPECT_TRUE(GapsArePoison(op.values));
  }
}

TEST_F(VisionTest, BiasFusedWithAProductGivesTheBitsOfTheTwoOps) {
  constexpr int kRows = 70, kInputs = 128, kOutputs = 192;
  const Matrix<Bf16> in = Upload(NormalBf16(kRows * kInputs, 2), kRows, kInputs);
  const Weight weight = RandomWeight({kOutputs, kInputs}).weight;
  const float* bias = Upload(Normal(kOutputs));
  for (const Gelu gelu : {Gelu::kNone, Gelu::kTanh, Gelu::kErf}) {
    const Matrix<Bf16> together = Poisoned<Bf16>(kRows, kOutputs), apart = Poisoned<Bf16>(kRows, kOutputs);
    RunOp(Fused{Linear{Phase::kPrefill, in, weight, together}, AddBias{together, bias, gelu}});
    RunOp(Linear{Phase::kPrefill, in, weight, apart});
    RunOp(AddBias{apart, bias, gelu});
    EXPECT_TRUE(SameBits(Download(together), Download(apart)));
    EXPECT_TRUE(GapsArePoison(together));
  }
}

TEST_F(VisionTest, PatchesGoByColourThenFrameThenLine) {
  constexpr int kHeight = 32, kWidth = 64;
  const std::vector<RopePosition> places = {{0, 1, 3}, {0, 0, 2}};
  for (const int frames : {1, 2}) {
    std::vector<uint8_t> pixels(frames * kHeight * kWidth * kColors);
    std::ranges::generate(pixels, random());
    const MakePatches op = {Upload(pixels),
                            frames,
                            kHeight,
                            kWidth,
                            {0.4f, 0.5f, 0.6f},
                            {0.2f, 0.3f, 0.5f},
                            Upload(places),
                            Poisoned<Bf16>(places.size(), kPatchValues)};
    RunOp(op);
    std::vector<float> expected;
    for (const RopePosition& place : places) {
      for (int i = 0; i < kPatchValues; ++i) {
        const int color = i / 512, frame = std::min(i / 256 % 2, frames - 1);
        const int y = 16 * place.axes[1] + i / 16 % 16, x = 16 * place.axes[2] + i % 16;
        const double value = pixels[((frame * kHeight + y) * kWidth + x) * kColors + color] / 255.0;
        expected.push_back((value - op.mean[color]) / op.deviation[color]);
      }
    }
    EXPECT_TRUE(AllNear(ToFloats(Download(op.out)), expected, 1e-6f, kRounding));
    EXPECT_TRUE(GapsArePoison(op.out));
  }
}

TEST_F(VisionTest, PlacesAreSampledCornerToCorner) {
  constexpr int kSide = 5, kColumns = 8, kGridRows = 2, kGridColumns = 14;
  const std::vector<float> table = Normal(kSide * kSide * kColumns);
  const auto tent = [](int patch, int patches, int entry) {
    return std::max(0.0, 1 - std::abs(patch * (kSide - 1.0) / (patches - 1) - entry));
  };
  for (const auto& [rows, columns] : {std::pair(kGridRows, kGridColumns), std::pair(6, 4)}) {
    std::vector<RopePosition> places;
    std::vector<float> expected(rows * columns * kColumns);
    for (int patch = 0; patch < rows * columns; ++patch) {
      places.push_back({0, patch / columns, patch % columns});
      for (size_t i = 0; i < table.size(); ++i) {
        const int entry = i / kColumns;
        expected[patch * kColumns + i % kColumns] += table[i] * tent(patch / columns, rows, entry / kSide) *
                                                     tent(patch % columns, columns, entry % kSide);
      }
    }
    const EmbedPlaces op = {Upload(table), kSide,          rows,
                            columns,       Upload(places), Poisoned<float>(places.size(), kColumns)};
    RunOp(op);
    EXPECT_TRUE(AllNear(Download(op.out), expected, 1e-5f, 0));
    EXPECT_TRUE(GapsArePoison(op.out));
  }
}

}  // namespace
}  // namespace mekong::kernels
