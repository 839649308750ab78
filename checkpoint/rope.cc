#include "checkpoint/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/str_cat.h"

namespace mekong::checkpoint {
namespace {

constexpr std::string_view kPlainKeys[] = {
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"};
constexpr std::string_view kYarnKeys[] = {
    "factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "truncate"};

struct Settings {
  const std::vector<JsonObject>& sections;
  const JsonObject& config;

  const JsonObject& Holder(std::string_view key) const {
    const auto found = std::ranges::find_if(sections, [&](const JsonObject& one) { return one.Has(key); });
    return found != sections.end() ? *found : config;
  }
  double Number(std::string_view key, double min, double max, std::optional<double> fallback = {}) const {
    return Holder(key).Number(key, min, max, fallback);
  }
};

// Also refuses the keys that the chosen type would ignore.
bool AsksForYarn(const std::vector<JsonObject>& sections) {
  std::optional<bool> yarn;
  for (const JsonObject& section : sections) {
    const char* type_key = section.Has("rope_type") ? "rope_type" : "type";
    if (!yarn && section.Has(type_key)) {
      yarn = section.Text(type_key) == "yarn";
      if (!*yarn && section.Text(type_key) != "default") {
        section.Refuse(type_key, R"(Mekong supports only "default" and "yarn")");
      }
    }
  }
  for (const JsonObject& section : sections) {
    for (const std::string& key : section.Keys()) {
      if (std::ranges::count(kPlainKeys, key) > 0) continue;
      if (std::ranges::count(kYarnKeys, key) == 0)
        section.Refuse(key, "Mekong does not support that setting");
      if (!yarn.value_or(false) && section.Text("rope_type", section.Text("type", "")) != "yarn") {
        section.Refuse(key, R"(applies only with rope_type "yarn")");
      }
    }
  }
  return yarn.value_or(false);
}

// Time, height and width take turns, until height's and width's sections are used up.
void ReadAxes(const Settings& settings, wire::ModelShape::Rope& rope) {
  const int pairs = rope.frequencies_size();
  settings.Holder("mrope_interleaved").Expect("mrope_interleaved", "true");
  const JsonObject& holder = settings.Holder("mrope_section");
  std::vector<int64_t> section = holder.Integers("mrope_section", 0, 256);
  if (!section.empty() && section.size() != 3) holder.Refuse("mrope_section", "must hold three numbers");
  section.resize(3);
  for (int pair = 0; pair < pairs; ++pair) rope.add_axes(pair < 3 * section[pair % 3] ? pair % 3 : 0);
}

// Slow pairs are slowed by `factor`, fast ones are kept, and those between are blended.
void ApplyYarn(const Settings& settings, double theta, wire::ModelShape& shape) {
  wire::ModelShape::Rope& rope = *shape.mutable_rope();
  const int pairs = rope.frequencies_size();
  const double trained =
      settings.Number("original_max_position_embeddings", 2, kMaxPositions, shape.max_positions());
  const double factor = settings.Number("factor", 1, 1024);

  const auto pair_turning = [&](double turns) {
    return pairs * std::log(trained / (2 * std::numbers::pi * turns)) / std::log(theta);
  };
  double low = pair_turning(settings.Number("beta_fast", 1e-3, 1e6, 32));
  double high = pair_turning(settings.Number("beta_slow", 1e-3, 1e6, 1));
  if (settings.Holder("truncate").Flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, 2.0 * pairs - 1);

  for (int pair = 0; pair < pairs; ++pair) {
    const double slowed = std::clamp((pair - low) / std::max(high - low, 1e-3), 0.0, 1.0);
    rope.set_frequencies(pair, rope.frequencies(pair) * (1 - slowed + slowed / factor));
  }
  rope.set_magnitude(settings.Number("attention_factor", 1e-3, 1e3, 0.1 * std::log(factor) + 1));
  shape.set_max_positions(std::clamp<double>(trained * factor, shape.max_positions(), kMaxPositions));
}

}  // namespace

void ReadRope(const std::vector<JsonObject>& sections, const JsonObject& config, bool partial,
              wire::ModelShape& shape) {
  const Settings settings{sections, config};
  const bool yarn = AsksForYarn(sections);
  const float theta = settings.Number("rope_theta", 2, 1e15, 1e4);
  const int dimensions = shape.attention().head_size() *
                         settings.Number("partial_rotary_factor", partial ? 0.01 : 1, 1, partial ? 0.25 : 1);
  if (dimensions == 0 || dimensions % 32 != 0) {
    settings.Holder("partial_rotary_factor")
        .Refuse("partial_rotary_factor",
                absl::StrCat("must rotate a multiple of 32 dimensions, not ", dimensions));
  }

  wire::ModelShape::Rope& rope = *shape.mutable_rope();
  // In fp32 as in training: far into a context, a frequency's last bit shows.
  for (int i = 0; i < dimensions; i += 2) {
    rope.add_frequencies(1 / std::pow(theta, static_cast<float>(i) / dimensions));
  }
  rope.set_magnitude(1);
  ReadAxes(settings, rope);
  if (yarn) ApplyYarn(settings, theta, shape);
}

}  // namespace mekong::checkpoint
