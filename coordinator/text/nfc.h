#pragma once

#include "coordinator/text/sourced_text.h"

namespace mekong::coordinator {

// Unicode's normalisation form C, of valid UTF-8. A character that changes counts as a user's text.
SourcedText ToNfc(const SourcedText& text);

}  // namespace mekong::coordinator
