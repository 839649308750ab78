#include "coordinator/engine/embedding_cache.h"

#include <algorithm>

#include "parallel/tower_plan.h"

namespace mekong::coordinator {

int EmbeddingCache::Read(const PromptMedium& medium) {
  Entry& entry = entries_.at(medium.layout.key());
  entry.read_in_step = step_;
  return entry.first_row;
}

std::optional<int> EmbeddingCache::MakeRoom(int rows) {
  const int capacity =
      parallel::EmbeddingRows(options_.vision, options_.ranks, options_.limits.max_model_len());
  const int first = next_row_ + rows <= capacity ? next_row_ : 0;
  const auto in_the_way = [&](const auto& item) {
    return item.second.first_row < first + rows && first < item.second.first_row + item.second.rows;
  };
  const auto needed = [&](const auto& item) { return item.second.read_in_step == step_ && in_the_way(item); };
  if (std::ranges::any_of(entries_, needed)) return std::nullopt;
  absl::erase_if(entries_, in_the_way);
  return first;
}

double EmbeddingCache::Encode(const PromptMedium& medium, double max_work, wire::Step& step) {
  const parallel::TowerPlan plan(options_.vision, options_.ranks, medium.Tokens());
  if (!unfinished_ || unfinished_->key != medium.layout.key()) {
    const std::optional<int> first_row = MakeRoom(plan.padded_tokens());
    if (!first_row) return 0;
    unfinished_ = Unfinished{medium.layout.key(), *first_row};
  }
  int& unit = unfinished_->next_unit;
  wire::Encoding& slice = *step.add_encodings();
  slice.set_begin(unit);
  if (unit == 0) {
    *slice.mutable_medium() = medium.layout;
    slice.set_pixels(medium.pixels);
    slice.set_first_row(unfinished_->first_row);
  }
  double work = plan.Work(unit++);
  while (unit < plan.units() && work + plan.Work(unit) <= max_work) work += plan.Work(unit++);
  slice.set_end(unit);

  if (unit == plan.units()) {
    entries_[unfinished_->key] = {unfinished_->first_row, medium.Tokens()};
    next_row_ = unfinished_->first_row + medium.Tokens();
    unfinished_.reset();
  }
  return work;
}

}  // namespace mekong::coordinator
