// The part of Jinja that chat templates use, as transformers sets it up.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "coordinator/text/jinja/syntax.h"

namespace mekong::coordinator::jinja {

// Errors are INVALID_ARGUMENT, and give the template's line. Any thread may render.
class Template {
 public:
  // A step is a statement, an expression, or 64 bytes of an operation's operands and result.
  static constexpr int64_t kMaxSteps = 20'000'000;

  static absl::StatusOr<Template> Parse(std::string_view source);

  absl::StatusOr<SourcedText> Render(const Dict& variables, int64_t max_steps = kMaxSteps) const;

 private:
  explicit Template(Block block) : block_(std::move(block)) {}

  Block block_;
};

}  // namespace mekong::coordinator::jinja
