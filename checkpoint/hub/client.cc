#include "checkpoint/hub/client.h"

#include <curl/curl.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "checkpoint/json_file.h"
#include "process/certificates.h"
#include "process/file.h"
#include "process/quoted.h"

namespace mekong::checkpoint {
namespace {

namespace fs = std::filesystem;

std::string Variable(const char* name, std::string_view fallback = "") {
  const char* value = std::getenv(name);
  return std::string(value != nullptr && *value != '\0' ? value : fallback);
}

bool IsOn(const char* name) {
  const std::string value = absl::AsciiStrToLower(Variable(name));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

int Seconds(const char* name, int fallback) {
  int64_t seconds = 0;
  return absl::SimpleAtoi(Variable(name), &seconds) ? std::clamp<int64_t>(seconds, 1, 3600) : fallback;
}

fs::path PathVariable(const char* name, const fs::path& fallback) {
  const std::string path = Variable(name, fallback.string());
  return path.starts_with("~/") ? Variable("HOME") + path.substr(1) : path;
}

absl::StatusOr<std::string> ReadToken(const fs::path& home) {
  if (IsOn("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  std::string text = Variable("HF_TOKEN", Variable("HUGGING_FACE_HUB_TOKEN"));
  if (text.empty()) text = process::ReadFile(PathVariable("HF_TOKEN_PATH", home / "token")).value_or("");
  const std::string_view token = absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xef\xbb\xbf"));
  if (!std::ranges::all_of(token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(
        "the Hugging Face token (HF_TOKEN or the token file) must be one ASCII word");
  }
  return std::string(token);
}

class Request {
 public:
  Request(const HubSettings& hub, std::string_view path, int timeout_seconds) : hub_(hub) {
    Set(CURLOPT_URL, absl::StrCat(hub.endpoint, "/", path).c_str());
    Set(CURLOPT_PROTOCOLS_STR, hub.endpoint.starts_with("https:") ? "https" : "http,https");
    Set(CURLOPT_FOLLOWLOCATION, 1L);
    Set(CURLOPT_MAXREDIRS, 10L);
    Set(CURLOPT_FAILONERROR, 1L);
    Set(CURLOPT_NOSIGNAL, 1L);
    Set(CURLOPT_USERAGENT, "mekong");
    Set(CURLOPT_BUFFERSIZE, 1L << 20);
    Set(CURLOPT_CONNECTTIMEOUT, long{timeout_seconds});
    Set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    Set(CURLOPT_LOW_SPEED_TIME, long{timeout_seconds});
    process::TrustSystemCertificates(curl_.get());
    if (!hub.token.empty()) {
      // libcurl drops this on a redirect to another host, port or scheme.
      Set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      Set(CURLOPT_XOAUTH2_BEARER, hub.token.c_str());
    }
  }

  template <class Value>
  void Set(CURLoption option, Value value) {
    curl_easy_setopt(curl_.get(), option, value);
  }

  absl::Status Perform(absl::FunctionRef<absl::Status(std::string_view)> write) {
    struct Sink {
      decltype(write) take;
      absl::Status status;
    } sink{write};
    Set(CURLOPT_WRITEDATA, &sink);
    Set(
        CURLOPT_WRITEFUNCTION, +[](char* data, size_t, size_t bytes, Sink* to) -> size_t {
          to->status = to->take({data, bytes});
          return to->status.ok() ? bytes : CURL_WRITEFUNC_ERROR;
        });
    const CURLcode result = curl_easy_perform(curl_.get());
    ABSL_RETURN_IF_ERROR(sink.status);
    if (result == CURLE_OK) return absl::OkStatus();
    if (result == CURLE_HTTP_RETURNED_ERROR) return Refusal();
    return absl::UnavailableError(
        absl::StrCat("the connection to the hub failed: ", curl_easy_strerror(result)));
  }

  long HttpStatus() const {
    long status = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &status);
    return status;
  }

  // From the last response, or from the one with index `hop` along the redirects. Empty if absent.
  std::string Header(const char* name, int hop = -1) const {
    curl_header* header = nullptr;
    return curl_easy_header(curl_.get(), name, 0, CURLH_HEADER, hop, &header) == CURLHE_OK ? header->value
                                                                                           : "";
  }

 private:
  absl::Status Refusal() const {
    const long status = HttpStatus();
    const std::string answer = absl::StrCat("the hub answered ", status);
    if (status == 401 || status == 403) {
      return absl::PermissionDeniedError(absl::StrCat(
          answer, ": the model is gated, private or misspelt, ",
          hub_.token.empty() ? "and no token was given (set HF_TOKEN)" : "or the token lacks access to it"));
    }
    if (status == 404) return absl::NotFoundError(answer + ": it has no such model, revision or file");
    if (status == 408 || status == 429 || status >= 500)
      return absl::UnavailableError(answer + ": try again later");
    return absl::UnknownError(answer);
  }

  const HubSettings& hub_;
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_{curl_easy_init(), curl_easy_cleanup};
};

}  // namespace

absl::StatusOr<HubSettings> HubSettingsFromEnvironment() {
  const fs::path home = PathVariable("HF_HOME", PathVariable("XDG_CACHE_HOME", "~/.cache") / "huggingface");
  ABSL_ASSIGN_OR_RETURN(std::string token, ReadToken(home));
  return HubSettings{
      .cache =
          fs::absolute(PathVariable("HF_HUB_CACHE", PathVariable("HUGGINGFACE_HUB_CACHE", home / "hub"))),
      .endpoint = std::string(absl::StripSuffix(Variable("HF_ENDPOINT", "https://huggingface.co"), "/")),
      .token = std::move(token),
      .offline = IsOn("HF_HUB_OFFLINE") || IsOn("TRANSFORMERS_OFFLINE"),
      .progress = !IsOn("HF_HUB_DISABLE_PROGRESS_BARS"),
      .answer_seconds = Seconds("HF_HUB_ETAG_TIMEOUT", 10),
      .stall_seconds = Seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30)};
}

absl::StatusOr<std::string> HubText(const HubSettings& hub, std::string_view path) {
  std::string text;
  ABSL_RETURN_IF_ERROR(Request(hub, path, hub.answer_seconds).Perform([&](std::string_view bytes) {
    text.append(bytes);
    return text.size() <= kMaxJsonBytes ? absl::OkStatus()
                                        : absl::OutOfRangeError("the hub's answer is too long");
  }));
  return text;
}

absl::StatusOr<RemoteFile> HubStat(const HubSettings& hub, std::string_view path) {
  Request request(hub, path, hub.answer_seconds);
  request.Set(CURLOPT_NOBODY, 1L);
  const absl::Status status = request.Perform([](std::string_view) { return absl::OkStatus(); });

  // The hub describes a large file as it redirects to storage, whose own answer then does not matter. A
  // renamed model is redirected once before that.
  std::string etag, size;
  for (int hop = 0; hop < 2 && size.empty(); ++hop) {
    etag = request.Header("X-Linked-Etag", hop);
    size = request.Header("X-Linked-Size", hop);
  }
  if (etag.empty() || size.empty()) {
    ABSL_RETURN_IF_ERROR(status);
    etag = request.Header("ETag");
    size = request.Header("Content-Length");
  }
  RemoteFile file{.etag = std::string(absl::StripPrefix(etag, "W/"))};
  std::erase(file.etag, '"');
  if (!absl::SimpleAtoi(size, &file.bytes) || file.bytes < 0 || file.bytes > int64_t{1} << 40) {
    return absl::UnknownError(absl::StrCat("the hub gave the size ", process::Quoted(size)));
  }
  return file;
}

absl::Status HubRead(const HubSettings& hub, std::string_view path, int64_t offset,
                     absl::FunctionRef<absl::Status(int64_t, std::string_view)> write) {
  Request request(hub, path, hub.stall_seconds);
  if (offset > 0) request.Set(CURLOPT_RANGE, absl::StrCat(offset, "-").c_str());
  int64_t received = 0;
  return request.Perform([&](std::string_view bytes) {
    const int64_t start = (request.HttpStatus() == 206 ? offset : 0) + received;
    received += bytes.size();
    return write(start, bytes);
  });
}

std::string UrlEscape(std::string_view text) {
  const std::unique_ptr<char, decltype(&curl_free)> escaped(
      curl_easy_escape(nullptr, text.data(), text.size()), curl_free);
  return escaped.get();
}

}  // namespace mekong::checkpoint
