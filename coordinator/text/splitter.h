#pragma once

#include <memory>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

struct pcre2_real_code_8;

namespace mekong::coordinator {

// Cuts text into the matches of a regular expression and the gaps between them.
class Splitter {
 public:
  static absl::StatusOr<Splitter> Compile(std::string_view pattern);

  // `text` is valid UTF-8. No piece is empty.
  absl::Status Split(std::string_view text,
                     absl::FunctionRef<absl::Status(std::string_view)> take_piece) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace mekong::coordinator
