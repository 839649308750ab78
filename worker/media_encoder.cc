#include "worker/media_encoder.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "absl/log/check.h"
#include "checkpoint/vision_config.h"
#include "worker/media_layout.h"

namespace mekong::worker {
namespace {

using kernels::Bf16;
using kernels::kMergedPatches;
using kernels::kMergeSide;
using parallel::TowerPlan;

constexpr int kPagePatches = TowerPlan::kPagePatches;
constexpr int kSlabPages = 64;
constexpr int kTokenSide = kMergeSide * kernels::kPatchSide;
constexpr int64_t kTokenFrameBytes = kTokenSide * kTokenSide * kernels::kColors;

// Tokens go row by row, and so do the patches within each.
kernels::RopePosition PlaceOf(int patch, int token_columns) {
  const int token = patch / kMergedPatches, corner = patch % kMergedPatches;
  return {0, token / token_columns * kMergeSide + corner / kMergeSide,
          token % token_columns * kMergeSide + corner % kMergeSide};
}

}  // namespace

MediaEncoder::MediaEncoder(kernels::Device& device, const Group& group, Arena& arena,
                           const VisionTower& tower, const wire::ModelShape& shape, int max_model_len)
    : device_(device),
      group_(group),
      tower_(tower),
      vision_(shape.vision()),
      largest_(vision_, group.ranks, parallel::MaxMediumTokens(vision_, max_model_len)),
      current_{.plan = largest_},
      head_size_(shape.vision().width() / shape.vision().heads()) {
  const int padded_size = checkpoint::PaddedHeadSize(shape.vision()), width = shape.vision().width();
  const int own = largest_.pages() * kPagePatches, slab = std::min(own, kSlabPages * kPagePatches);
  const int pages = group.ranks * largest_.pages();
  pixels_ = arena.Array<uint8_t>(int64_t{largest_.patches()} * kernels::kPatchValues);
  pages_ = arena.Array<int32_t>(pages);
  cache_ = {.layout = {.kv_heads = shape.vision().heads(), .head_size = kernels::RoundUp(padded_size, 64)},
            .kv_pages = {pages_, 1, pages, pages}};
  cache_.pool = arena.Array<std::byte>(pages * cache_.layout.PageBytes());
  frequencies_ = arena.Array<float>(padded_size / 2);
  axes_ = arena.Array<int32_t>(padded_size / 2);
  places_ = arena.Array<kernels::RopePosition>(own);
  rotation_ = arena.Rows<float>(own, padded_size);
  residual_ = arena.Rows<float>(own, width);
  normed_ = arena.Rows<Bf16>(own, width);
  segment_ = arena.Array<kernels::Segment>(1);
  segment_of_row_ = arena.Array<int32_t>(slab);
  first_ = arena.Rows<Bf16>(slab, tower.widest()).data;
  second_ = arena.Rows<Bf16>(slab, tower.widest()).data;
  embeddings_ =
      arena.Rows<Bf16>(parallel::EmbeddingRows(vision_, group.ranks, max_model_len), shape.hidden_size());
}

void MediaEncoder::Measure() const {
  for (int unit = 0; unit < largest_.units(); unit += largest_.pages())
    RunSlab({largest_, {.pixels = pixels_}, embeddings_, unit}, std::min(largest_.pages(), kSlabPages));
}

void MediaEncoder::Prepare(Staging& staging) const {
  std::vector<int32_t> pages(cache_.kv_pages.columns);
  std::iota(pages.begin(), pages.end(), 0);
  staging.Upload(pages_, pages);

  // Half of a head's pairs turn with the patch's row, and the other half with its column.
  const int each = head_size_ / 4;
  std::vector<float> frequencies;
  std::vector<int32_t> axes;
  for (int pair = 0; pair < 2 * each; ++pair) {
    frequencies.push_back(std::pow(kernels::kVisionRopeTheta, -1.0 * (pair % each) / each));
    axes.push_back(1 + pair / each);
  }
  staging.Upload(frequencies_, frequencies);
  staging.Upload(axes_, axes);
}

Activations MediaEncoder::Embeddings(int first_row, int rows) const {
  CHECK(first_row >= 0 && first_row + rows <= embeddings_.rows);
  return embeddings_.Rows(first_row, rows);
}

void MediaEncoder::Encode(const wire::Encoding& slice, Staging& staging) {
  if (slice.begin() == 0) Begin(slice, staging);
  const TowerPlan& plan = current_.plan;
  int& unit = current_.next_unit;
  if (!staging.status().ok()) return;
  CHECK(slice.begin() == unit && slice.end() <= plan.units());
  while (unit < slice.end()) {
    const int page = unit % plan.pages(),
              pages = std::min({slice.end() - unit, plan.pages() - page, kSlabPages});
    const kernels::Segment segment{.rows = Patches(plan, page, pages),
                                   .position = FirstPatch(plan) + page * kPagePatches};
    staging.Upload(segment_, std::span(&segment, 1));
    if (!staging.status().ok()) return;
    RunSlab(current_, pages);
    if (page + pages == plan.pages()) Exchange(plan.StageOf(unit).kind);
    unit += pages;
  }
}

void MediaEncoder::Begin(const wire::Encoding& slice, Staging& staging) {
  const wire::Medium& medium = slice.medium();
  const TowerPlan plan(vision_, group_.ranks, Tokens(medium));
  const std::span pixels(reinterpret_cast<const uint8_t*>(slice.pixels().data()), slice.pixels().size());
  const size_t frame_bytes = Tokens(medium) * kTokenFrameBytes;
  CHECK_LE(plan.patches(), largest_.patches());
  CHECK(pixels.size() == frame_bytes || pixels.size() == kernels::kPatchFrames * frame_bytes);
  CHECK(medium.mean_size() == kernels::kColors && medium.deviation_size() == kernels::kColors);
  current_ = {plan, {.pixels = pixels_}, Embeddings(slice.first_row(), plan.padded_tokens())};
  kernels::MakePatches& image = current_.image;
  image.frames = pixels.size() / frame_bytes;
  image.height = medium.rows() * kTokenSide;
  image.width = medium.columns() * kTokenSide;
  std::ranges::copy(medium.mean(), image.mean);
  std::ranges::copy(medium.deviation(), image.deviation);

  std::vector<kernels::RopePosition> places(Patches(plan, 0, plan.pages()));
  for (int i = 0; i < places.size(); ++i) places[i] = PlaceOf(FirstPatch(plan) + i, medium.columns());
  staging.Upload(pixels_, pixels);
  staging.Upload(places_, places);
  // Attention scales its scores for the padded head. Rotation lengthens queries and keys to make up for that.
  const float magnitude = std::pow(1.0 * cache_.layout.head_size / head_size_, 0.25);
  device_.Run(
      kernels::MakeRotation{places_, frequencies_, axes_, magnitude, rotation_.Rows(0, places.size())});
}

int MediaEncoder::FirstPatch(const TowerPlan& plan) const {
  return group_.rank * plan.pages() * kPagePatches;
}

int MediaEncoder::Patches(const TowerPlan& plan, int first_page, int pages) const {
  return std::clamp(plan.patches() - FirstPatch(plan) - first_page * kPagePatches, 0, pages * kPagePatches);
}

// Runs the next units, which are all of one stage.
void MediaEncoder::RunSlab(const Progress& medium, int pages) const {
  const TowerPlan& plan = medium.plan;
  const int page = medium.next_unit % plan.pages(), first = page * kPagePatches,
            rows = Patches(plan, page, pages);
  if (rows == 0) return;
  tower_.Run(
      plan.StageOf(medium.next_unit), {device_, medium.image, plan.patches(), cache_},
      {.batch = {.phase = kernels::Phase::kPrefill,
                 .rows = rows,
                 .sequences = 1,
                 .longest = rows,
                 .segments = segment_,
                 .segment_of_row = segment_of_row_},
       .places = places_ + first,
       .rotation = rotation_.Rows(first, rows),
       .residual = residual_.Rows(first, rows),
       .normed = normed_.Rows(first, rows),
       .embeddings = medium.out.Rows((FirstPatch(plan) + first) / kMergedPatches, rows / kMergedPatches),
       .first = first_,
       .second = second_});
}

void MediaEncoder::Exchange(TowerPlan::Kind finished) const {
  const int64_t pages = current_.plan.pages();
  if (finished == TowerPlan::Kind::kRemember)
    group_.AllGather(cache_.pool, pages * cache_.layout.PageBytes());
  if (finished == TowerPlan::Kind::kMerge)
    group_.AllGather(current_.out.data, pages * TowerPlan::kTokensInPage * current_.out.stride);
}

}  // namespace mekong::worker
