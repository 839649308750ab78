// A request's messages, tools and variables: checked, and made into a template's values with their sources.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "absl/status/statusor.h"
#include "coordinator/text/jinja/value.h"

namespace mekong::coordinator {

struct MessageOptions {
  bool takes_late_system;         // else such a message is given as a user's, in its place
  std::string_view final_suffix;  // for the last message's content
};

// `developer` becomes `system`, and those that open the conversation become one. Content becomes a string,
// unless it has parts of type image or video, and a call's arguments an object.
absl::StatusOr<jinja::Value> ReadMessages(const nlohmann::ordered_json& messages,
                                          const MessageOptions& options);
// None if there are none.
absl::StatusOr<jinja::Value> ReadTools(const nlohmann::ordered_json& tools);
absl::StatusOr<jinja::Dict> ReadVariables(const nlohmann::ordered_json& variables);

}  // namespace mekong::coordinator
