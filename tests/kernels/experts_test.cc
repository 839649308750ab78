#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "tests/kernels/linear_reference.h"
#include "tests/kernels/op_test.h"

namespace mekong::kernels {
namespace {

constexpr int kHidden = 128;

struct Mixture {
  int rows = 5;
  int experts = 6;
  int per_token = 2;
  bool renormalize = true;
  int first_expert = 0;
  int held = 6;
  int width = 128;
  int shared_width = 128;
  bool bf16_shared = false;
  std::optional<WeightFormat> down_format;
};

class ExpertsTest : public OpTest, public testing::WithParamInterface<PhaseAndFormat> {
 protected:
  void Prepare(const Mixture& mixture) {
    mixture_ = mixture;
    const WeightFormat format = std::get<1>(GetParam());
    const WeightFormat shared_format = mixture.bf16_shared ? kBf16Format : format;
    up_ = RandomWeight({2 * mixture.width, kHidden, mixture.held, true, format});
    down_ = RandomWeight({kHidden, mixture.width, mixture.held, false, mixture.down_format.value_or(format)});
    shared_up_ = RandomWeight({2 * mixture.shared_width, kHidden, 1, true, shared_format});
    shared_down_ = RandomWeight({kHidden, mixture.shared_width, 1, false, shared_format});
    in_ = ToFloats(NormalBf16(mixture.rows * kHidden));
    router_ = Normal(mixture.rows * (mixture.experts + 1));
  }

  bool Rounds(const TestWeight& weight) { return RoundsInputs(device(), std::get<0>(GetParam()), weight); }

  float* Logits(int row) { return &router_[row * (mixture_.experts + 1)]; }

  std::vector<float> RunRows(int first, int count) {
    const Matrix<Bf16> out = Poisoned<Bf16>(count, kHidden);
    RunOp(Experts{std::get<0>(GetParam()), Upload(ToBf16s(in_), mixture_.rows, kHidden).Rows(first, count),
                  Upload(router_, mixture_.rows, mixture_.experts + 1).Rows(first, count), mixture_.per_token,
                  mixture_.renormalize, mixture_.first_expert, up_.weight, down_.weight, shared_up_.weight,
                  shared_down_.weight, out});
    EXPECT_TRUE(GapsArePoison(out));
    return ToFloats(Download(out));
  }

  // Adds to `sum`, and to the `variances` that integer weights allow it.
  void AddReferenceRow(int row, float* sum, float* variances) {
    const float* in = &in_[row * kHidden];
    const auto add = [&](double weight, const TestWeight& up, const TestWeight& down, int matrix) {
      const std::vector<float> hidden = ToFloats(ToBf16s(ReferenceLinear(in, up, Rounds(up), matrix)));
      std::vector<float> out = ReferenceLinear(hidden.data(), down, Rounds(down), matrix);
      if (IsCuda(device())) out = ToFloats(ToBf16s(out));
      for (int i = 0; i < kHidden; ++i) sum[i] += weight * out[i];

      std::vector<float> of_hidden = OutputVariances(in, InputVariances(in, up), up, matrix);
      std::ranges::transform(of_hidden, InputVariances(hidden.data(), down), of_hidden.begin(), std::plus());
      const std::vector<float> of_out = OutputVariances(hidden.data(), of_hidden, down, matrix);
      for (int i = 0; i < kHidden; ++i) variances[i] += weight * weight * of_out[i];
    };

    const float* logits = Logits(row);
    std::vector<int> order(mixture_.experts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int a, int b) { return logits[a] > logits[b]; });
    double total = 0;
    for (int i = 0; i < (mixture_.renormalize ? mixture_.per_token : mixture_.experts); ++i) {
      total += std::exp(double{logits[order[i]]});
    }
    for (int i = 0; i < mixture_.per_token; ++i) {
      const int matrix = order[i] - mixture_.first_expert;
      if (matrix >= 0 && matrix < mixture_.held)
        add(std::exp(double{logits[order[i]]}) / total, up_, down_, matrix);
    }
    add(ReferenceSigmoid(logits[mixture_.experts]), shared_up_, shared_down_, 0);
  }

  void ExpectReference() {
    std::vector<float> expected(mixture_.rows * kHidden), variances(expected.size());
    for (int row = 0; row < mixture_.rows; ++row) {
      AddReferenceRow(row, &expected[row * kHidden], &variances[row * kHidden]);
    }
    // The absolute part allows for hidden values that round the other way, which costs more in FP8.
    EXPECT_TRUE(
        AllNear(RunRows(0, mixture_.rows), expected, Rounds(up_) ? 4e-2f : 4e-3f, 0x1p-8f, variances));
  }

  void ExpectReference(const Mixture& mixture) {
    Prepare(mixture);
    ExpectReference();
  }

 private:
  Mixture mixture_;
  TestWeight up_, down_, shared_up_, shared_down_;
  std::vector<float> in_, router_;
};

TEST_P(ExpertsTest, MatchesReference) {
  ExpectReference({.rows = 1});
  ExpectReference({.rows = 70, .experts = 3, .held = 3, .shared_width = 256});
}

TEST_P(ExpertsTest, WithoutRenormalizing) { ExpectReference({.per_token = 3, .renormalize = false}); }

TEST_P(ExpertsTest, RankHoldsSomeOfManyExperts) {
  ExpectReference(
      {.rows = 9, .experts = 40, .per_token = kMaxExpertsPerToken, .first_expert = 17, .held = 3});
  Prepare({.experts = kMaxExperts, .per_token = 10, .first_expert = kMaxExperts - 2, .held = 2});
  Logits(1)[kMaxExperts - 1] = Logits(3)[kMaxExperts - 2] = 5;
  ExpectReference();
}

TEST_P(ExpertsTest, RankMayHoldNothing) {
  ExpectReference({.first_expert = 6, .held = 0});
  ExpectReference({.held = 2, .shared_width = 0});
  ExpectReference({.held = 0, .shared_width = 0});
}

TEST_P(ExpertsTest, SharedExpertHasItsOwnFormatAndWidth) {
  ExpectReference({.held = 2, .shared_width = 64, .bf16_shared = true});
}

TEST_P(ExpertsTest, TiesGoToTheLowerExpert) {
  Prepare({.rows = 2});
  std::fill_n(Logits(0), 6, 0.5f);
  Logits(1)[1] = Logits(1)[3] = Logits(1)[5] = 100;
  ExpectReference();
}

TEST_P(ExpertsTest, RowDependsNeitherOnItsBatchNorOnNanBesideIt) {
  constexpr int kRows = 40;
  Prepare({.rows = kRows, .experts = 4, .per_token = 3, .held = 4});
  std::fill_n(Logits(20), 5, NAN);
  Logits(21)[2] = NAN;
  const std::vector<float> all = RunRows(0, kRows);
  for (const auto& [first, count] : {std::pair(0, 1), {2, 18}, {22, 4}, {39, 1}}) {
    EXPECT_TRUE(SameBits(RunRows(first, count),
                         {all.begin() + first * kHidden, all.begin() + (first + count) * kHidden}))
        << count << " rows from " << first;
  }
}

INSTANTIATE_TEST_SUITE_P(Experts, ExpertsTest, PhasesAndFormats(), PhaseAndFormatName);

using IntegerExpertsTest = ExpertsTest;

TEST_P(IntegerExpertsTest, MatchesReference) {
  ExpectReference({.rows = 11, .experts = 3, .held = 2, .width = 64, .shared_width = 64});
  ExpectReference(
      {.rows = 1, .experts = 2, .held = 2, .width = 64, .shared_width = 0, .down_format = kQ6KFormat});
}

INSTANTIATE_TEST_SUITE_P(Experts, IntegerExpertsTest, PhasesAndIntegerFormats(), PhaseAndFormatName);

}  // namespace
}  // namespace mekong::kernels
