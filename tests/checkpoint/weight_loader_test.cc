// What logprobs cannot show. The parity tests prove that each rank gets the right slices.
#include "worker/weight_loader.h"

#include <cmath>
#include <cstring>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/safetensors/safetensors.h"
#include "checkpoint/weight_bytes.h"
#include "gmock/gmock.h"
#include "parallel/planner.h"
#include "tests/checkpoint/temporary_folder.h"

namespace mekong::checkpoint {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using enum Parameter;

constexpr char kDemo[] = "demo/model";

// Holds bf16 weights row by row, and runs nothing.
class PlainDevice final : public kernels::Device {
 public:
  int64_t free_bytes = INT64_MAX;

  absl::StatusOr<kernels::Buffer> Allocate(int64_t bytes, kernels::Placement) override {
    if (bytes > free_bytes) return absl::ResourceExhaustedError("full");
    return kernels::Buffer(new std::byte[bytes](), [](const std::byte* data) { delete[] data; });
  }
  void Copy(void* to, const void* from, int64_t bytes) override { std::memcpy(to, from, bytes); }
  int64_t WeightBytes(const kernels::WeightShape& shape) const override { return DenseBytes(shape); }
  void Pack(const kernels::Weight& weight, const kernels::WeightRows& rows) override {
    const int64_t row_bytes = 2 * weight.shape.columns,
                  row = rows.matrix * weight.shape.rows + rows.first_row;
    Copy(weight.data + row * row_bytes, rows.values, rows.rows * row_bytes);
  }
  std::unique_ptr<kernels::Fence> Mark() override {
    struct Passed : kernels::Fence {
      absl::StatusOr<bool> Reached() override { return true; }
      float SecondsSince(const Fence&) override { return 0; }
    };
    return std::make_unique<Passed>();
  }
  std::string Name() const override { return "the test device"; }
  int64_t FreeBytes() const override { return free_bytes; }
  int StateLag() const override { return 0; }
  void* NativeStream() const override { return nullptr; }
  absl::Status ReserveScratch(absl::FunctionRef<void()>) override { return absl::OkStatus(); }
  void Run(const kernels::Op&) override {}
  void RunRecorded(uint64_t, absl::FunctionRef<void()>) override {}
  void ForgetRecords() override {}
};

class Loader : public testing::Test {
 protected:
  absl::StatusOr<std::unique_ptr<worker::WeightLoader>> OpenLast(
      int ranks, int64_t budget = INT64_MAX, const std::filesystem::path& folder = kDemo) {
    return worker::OpenWeights(folder, shape_, parallel::Plan(shape_, ranks)->ranks(ranks - 1), device_,
                               budget);
  }

  const wire::ModelShape shape_ = Open(kDemo).value().shape;
  PlainDevice device_;
};

int64_t BytesReadSoFar() {
  std::string name;
  int64_t bytes = 0;
  std::ifstream("/proc/self/io") >> name >> bytes;
  return bytes;
}

TEST_F(Loader, AddsOneInFp32ToEveryNormButTheGatedOne) {
  const auto loader = OpenLast(1).value();
  const std::tuple<const float*, const char*, float> norms[] = {
      {loader->Vector(kFinalNorm), "model.norm.weight", 1},
      {loader->Vector(kMtpEmbeddingNorm), "mtp.pre_fc_norm_embedding.weight", 1},
      {loader->Vector(kMtpHiddenNorm), "mtp.pre_fc_norm_hidden.weight", 1},
      {loader->Vector(kMtpFinalNorm), "mtp.norm.weight", 1},
      {loader->Vector(kKeyNorm, 4), "mtp.layers.0.self_attn.k_norm.weight", 1},
      {loader->Vector(kGdnNorm, 1), "model.layers.1.linear_attn.norm.weight", 0}};
  ASSERT_TRUE(loader->Load().ok());
  const StoredTensors stored = OpenTensors(kDemo).value();
  for (const auto& [loaded, name, offset] : norms) {
    const std::vector<float> values = stored.at(name).ReadFloats({0, 128}, {0, 1}).value();
    for (int i = 0; i < 128; ++i) ASSERT_EQ(loaded[i], values[i] + offset) << name;
  }
}

TEST_F(Loader, ReadsOnlyTheRanksOwnRows) {
  const auto loader = OpenLast(4).value();
  int64_t own = 0;
  for (const Parameter parameter : {kQkv, kAttentionOut, kExpertsUp, kExpertsDown}) {
    own += device_.WeightBytes(loader->Matrix(parameter, 3).shape) * (parameter == kAttentionOut ? 4 : 1);
  }
  const int64_t before = BytesReadSoFar();
  if (before == 0) GTEST_SKIP() << "this kernel does not count a process's reads";
  ASSERT_TRUE(loader->Load().ok());
  EXPECT_NEAR(BytesReadSoFar() - before, own, 1000);
}

TEST_F(Loader, SaysWhatWouldFit) {
  EXPECT_THAT(OpenLast(1, 10 << 20).status().message(), HasSubstr("--tp 2 would fit"));
  EXPECT_THAT(OpenLast(1, 10 << 20).status().message(), HasSubstr("--quantize int8 would fit"));
  EXPECT_THAT(OpenLast(1, 7 << 20).status().message(), HasSubstr("--quantize int4 would fit"));
  EXPECT_TRUE(OpenLast(2, 10 << 20).ok());
  EXPECT_THAT(OpenLast(1, 1 << 20).status().message(), HasSubstr("no --tp would fit"));
}

TEST_F(Loader, ReportsAFailedAllocation) {
  const auto loader = OpenLast(1).value();
  device_.free_bytes = 0;
  EXPECT_EQ(loader->Matrix(kEmbedding).data, nullptr);
  EXPECT_EQ(loader->Load().message(), "full");
}

TEST_F(Loader, ReportsAFileThatShrinksMeanwhile) {
  const TemporaryFolder folder;
  std::filesystem::copy(kDemo, folder.path());
  const auto loader = OpenLast(1, INT64_MAX, folder.path()).value();
  loader->Matrix(kEmbedding);
  std::filesystem::resize_file(folder.path() / kWeightsFile, 1 << 20);
  EXPECT_THAT(loader->Load().message(), HasSubstr("model.safetensors is truncated"));
}

void WriteTensors(const TemporaryFolder& folder, std::string_view header, std::string_view data) {
  const uint64_t length = header.size();
  folder.Write(kWeightsFile,
               absl::StrCat(std::string_view(reinterpret_cast<const char*>(&length), 8), header, data));
}

TEST(StoredTensor, ScalesFp8AcrossTheEdgesOfBlocks) {
  std::string data(129 * 130, '\x38');  // ones
  data.replace(128 * 130 + 126, 4, "\x01\xfe\x08\x7f");
  const float scales[] = {2, 3, 5, 7};
  data.append(reinterpret_cast<const char*>(scales), sizeof(scales));
  const TemporaryFolder folder;
  WriteTensors(folder, R"({"w": {"dtype": "F8_E4M3", "shape": [129, 130], "data_offsets": [0, 16770]},
      "w_scale_inv": {"dtype": "F32", "shape": [2, 2], "data_offsets": [16770, 16786]}})",
               data);
  EXPECT_THAT(OpenTensors(folder.path())->at("w").ReadFloats({127, 2}, {126, 4}).value(),
              ElementsAre(2, 2, 3, 3, 5 * 0x1p-9f, 5 * -448, 7 * 0x1p-6f, testing::IsNan()));
}

TEST(Fingerprint, FollowsTheValuesAndNotTheirPlace) {
  const TemporaryFolder one, other;
  constexpr char kHeader[] = R"({"w": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}})";
  WriteTensors(one, kHeader, "abcd");
  WriteTensors(other, absl::StrCat(kHeader, "  "), "abcd");
  EXPECT_EQ(Fingerprint(one.path()).value(), Fingerprint(other.path()).value());
  WriteTensors(other, kHeader, "abce");
  EXPECT_NE(Fingerprint(one.path()).value(), Fingerprint(other.path()).value());
}

}  // namespace
}  // namespace mekong::checkpoint
