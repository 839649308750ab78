#include "coordinator/text/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace mekong::coordinator {
namespace {

absl::Status PcreError(std::string_view context, int code) {
  char message[128];
  pcre2_get_error_message(code, reinterpret_cast<PCRE2_UCHAR*>(message), sizeof message);
  return absl::InvalidArgumentError(absl::StrCat(context, ": ", message));
}

}  // namespace

absl::StatusOr<Splitter> Splitter::Compile(std::string_view pattern) {
  // PCRE2's own \s also takes U+180E, which Unicode no longer counts as space.
  const std::string exact = absl::StrReplaceAll(
      pattern, {{R"(\\)", R"(\\)"}, {R"(\s)", R"(\p{White_Space})"}, {R"(\S)", R"(\P{White_Space})"}});
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(exact.data()), exact.size(),
                                   PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr);
  if (!code) return PcreError(absl::StrCat("tokenizer.json: the pattern ", pattern), error);
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  Splitter splitter;
  splitter.code_.reset(code, pcre2_code_free);
  return splitter;
}

absl::Status Splitter::Split(std::string_view text,
                             absl::FunctionRef<absl::Status(std::string_view)> take_piece) const {
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  for (size_t done = 0; done < text.size();) {
    const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), done,
                                   PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), nullptr);
    if (result == PCRE2_ERROR_NOMATCH) return take_piece(text.substr(done));
    if (result < 0) return PcreError("cannot split the text into words", result);
    const size_t begin = bounds[0], end = bounds[1];
    if (begin > done) {
      ABSL_RETURN_IF_ERROR(take_piece(text.substr(done, begin - done)));
    }
    ABSL_RETURN_IF_ERROR(take_piece(text.substr(begin, end - begin)));
    done = end;
  }
  return absl::OkStatus();
}

}  // namespace mekong::coordinator
