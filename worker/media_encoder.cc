#include "worker/media_encoder.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "absl/log/check.h"
#include "checkpoint/vision_config.h"
#include "worker/media_layout.h"

namespace mekong::worker {
namespace {

using kernels::Bf16;
using kernels::kMergedPatches;
using kernels::kMergeSide;
using kernels::kPageTokens;

constexpr int kSlabPatches = 4096;
constexpr int kTokenSide = kMergeSide * kernels::kPatchSide;
constexpr int64_t kTokenFrameBytes = kTokenSide * kTokenSide * kernels::kColors;
constexpr int kLargestMediaCached = 2;

// Tokens go row by row, and so do the patches within each.
kernels::RopePosition PlaceOf(int patch, int token_columns) {
  const int token = patch / kMergedPatches, corner = patch % kMergedPatches;
  return {0, token / token_columns * kMergeSide + corner / kMergeSide,
          token % token_columns * kMergeSide + corner % kMergeSide};
}

}  // namespace

MediaEncoder::MediaEncoder(kernels::Device& device, const Group& group, Arena& arena,
                           const VisionTower& tower, const wire::ModelShape& shape, int max_tokens)
    : device_(device),
      group_(group),
      tower_(tower),
      max_tokens_(max_tokens),
      head_size_(shape.vision().width() / shape.vision().heads()) {
  const int padded_size = checkpoint::PaddedHeadSize(shape.vision()), width = shape.vision().width();
  const int own = PatchesEach(max_tokens), slab = std::min(own, kSlabPatches);
  const int pages = group.ranks * own / kPageTokens;
  pixels_ = arena.Array<uint8_t>(kernels::kPatchFrames * max_tokens * kTokenFrameBytes);
  pages_ = arena.Array<int32_t>(pages);
  cache_ = {.layout = {.kv_heads = shape.vision().heads(), .head_size = padded_size},
            .kv_pages = {pages_, 1, pages, pages}};
  cache_.pool = arena.Array<std::byte>(pages * cache_.layout.PageBytes());
  frequencies_ = arena.Array<float>(padded_size / 2);
  axes_ = arena.Array<int32_t>(padded_size / 2);
  places_ = arena.Array<kernels::RopePosition>(own);
  rotation_ = arena.Rows<float>(own, padded_size);
  residual_ = arena.Rows<float>(own, width);
  normed_ = arena.Rows<Bf16>(own, width);
  segments_ = arena.Array<kernels::Segment>(kernels::DivideUp(own, kSlabPatches));
  segment_of_row_ = arena.Array<int32_t>(slab);
  first_ = arena.Rows<Bf16>(slab, tower.widest()).data;
  second_ = arena.Rows<Bf16>(slab, tower.widest()).data;
  ring_ = arena.Rows<Bf16>(kLargestMediaCached * PaddedTokens(max_tokens), shape.hidden_size());
}

void MediaEncoder::Measure() const { tower_.Forward(Lay(max_tokens_, ring_)); }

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

Activations MediaEncoder::Embeddings(const wire::Medium& medium, Staging& staging) {
  const int tokens = Tokens(medium);
  CHECK_LE(tokens, max_tokens_);
  const auto found = std::ranges::find(cached_, medium.key(), &Entry::key);
  if (found != cached_.end()) return ring_.Rows(found->first_row, tokens);
  const Activations rows = ring_.Rows(Insert(medium.key(), PaddedTokens(tokens)).first_row, tokens);
  Encode(medium, rows, staging);
  return rows;
}

int MediaEncoder::PatchesEach(int tokens) const {
  return kernels::RoundUp(kernels::DivideUp(tokens * kMergedPatches, group_.ranks), kPageTokens);
}

const MediaEncoder::Entry& MediaEncoder::Insert(const std::string& key, int rows) {
  const int first = next_row_ + rows <= ring_.rows ? next_row_ : 0;
  next_row_ = first + rows;
  std::erase_if(cached_, [&](const Entry& entry) {
    return entry.first_row < next_row_ && first < entry.first_row + entry.rows;
  });
  return cached_.emplace_back(Entry{key, first, rows});
}

TowerPass MediaEncoder::Lay(int tokens, Activations out) const {
  const int patches = tokens * kMergedPatches, each = PatchesEach(tokens), start = group_.rank * each;
  TowerPass pass{device_, group_, {.pixels = pixels_}, patches, cache_, each / kPageTokens};
  for (int first = 0, own = std::min(each, patches - start); first < own; first += kSlabPatches) {
    const int rows = std::min(kSlabPatches, own - first);
    pass.slabs.push_back({.batch = {.phase = kernels::Phase::kPrefill,
                                    .rows = rows,
                                    .sequences = 1,
                                    .longest = rows,
                                    .segments = segments_ + pass.slabs.size(),
                                    .segment_of_row = segment_of_row_},
                          .places = places_ + first,
                          .rotation = rotation_.Rows(first, rows),
                          .residual = residual_.Rows(first, rows),
                          .normed = normed_.Rows(first, rows),
                          .embeddings = out.Rows((start + first) / kMergedPatches, rows / kMergedPatches),
                          .first = first_,
                          .second = second_});
  }
  return pass;
}

void MediaEncoder::Encode(const wire::Medium& medium, Activations out, Staging& staging) const {
  const std::span pixels(reinterpret_cast<const uint8_t*>(medium.pixels().data()), medium.pixels().size());
  const size_t frame_bytes = out.rows * kTokenFrameBytes;
  CHECK(pixels.size() == frame_bytes || pixels.size() == kernels::kPatchFrames * frame_bytes);
  CHECK(medium.mean_size() == kernels::kColors && medium.deviation_size() == kernels::kColors);
  TowerPass pass = Lay(out.rows, out);
  pass.image.frames = pixels.size() / frame_bytes;
  pass.image.height = medium.rows() * kTokenSide;
  pass.image.width = medium.columns() * kTokenSide;
  std::ranges::copy(medium.mean(), pass.image.mean);
  std::ranges::copy(medium.deviation(), pass.image.deviation);

  const int each = PatchesEach(out.rows);
  std::vector<kernels::Segment> segments;
  std::vector<kernels::RopePosition> places;
  for (const PatchSlab& slab : pass.slabs) {
    const int32_t first = group_.rank * each + places.size();
    segments.push_back({.rows = slab.batch.rows, .position = first});
    for (int row = 0; row < slab.batch.rows; ++row) places.push_back(PlaceOf(first + row, medium.columns()));
  }
  staging.Upload(pixels_, pixels);
  staging.Upload(segments_, segments);
  staging.Upload(places_, places);
  if (!staging.status().ok()) return;

  // Attention scales its scores for the padded head. Rotation lengthens queries and keys to make up for that.
  const float magnitude = std::pow(1.0 * cache_.layout.head_size / head_size_, 0.25);
  device_.Run(
      kernels::MakeRotation{places_, frequencies_, axes_, magnitude, rotation_.Rows(0, places.size())});
  tower_.Forward(pass);
  group_.AllGather(out.data, each / kMergedPatches * out.stride);
}

}  // namespace mekong::worker
