// A request's Chat and Format, as the template and the constraint compiler take them.
#pragma once

#include "absl/status/statusor.h"
#include "coordinator/text/chat_template.h"
#include "coordinator/text/constraint_compiler.h"
#include "proto/inference.pb.h"

namespace mekong::coordinator {

// All but their files.
absl::Status CheckAttachments(const v1::Chat& chat, bool model_takes_them);
// Its attachments must have been checked. Each becomes the template's placeholder.
absl::StatusOr<ChatPrompt> RenderChat(const v1::Chat& chat, const ChatTemplate& chat_template);

bool NeedsGrammar(const v1::GenerateRequest& request);
absl::StatusOr<ReplyDemands> DemandsOf(const v1::GenerateRequest& request);

}  // namespace mekong::coordinator
