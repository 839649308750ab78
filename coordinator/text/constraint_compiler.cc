#include "coordinator/text/constraint_compiler.h"

namespace mekong::coordinator {

class ConstraintCompiler::Cache {};

ConstraintCompiler::ConstraintCompiler(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}
ConstraintCompiler::~ConstraintCompiler() = default;

absl::Status ConstraintCompiler::Compile(const ReplyDemands& demands, ReplyFormat&, wire::Constraint&) const {
  if (demands.content.index() == 0 && demands.tool_choice == ReplyDemands::ToolChoice::kAuto &&
      !demands.thinking_budget)
    return absl::OkStatus();
  return absl::UnimplementedError("constrained decoding is not available yet");
}

}  // namespace mekong::coordinator
