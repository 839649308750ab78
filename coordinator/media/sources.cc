#include "coordinator/media/sources.h"

#include <curl/curl.h>
#include <linux/openat2.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "process/certificates.h"
#include "process/file.h"

namespace mekong::coordinator {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxRedirects = 5;
constexpr long kPatienceSeconds = 10;
constexpr long kSlowestBytesPerSecond = 16 << 10;
constexpr size_t kLongestUrl = 16 << 10;

absl::Status BadUrl(const auto&... cause) { return absl::InvalidArgumentError(absl::StrCat(cause...)); }

// Checked and fetched as one parse, so that no spelling means two things.
class Url {
 public:
  // False if it is not a URL. After a first one, it may be relative.
  bool Set(const std::string& text) {
    return text.find('\0') == std::string::npos &&
           curl_url_set(get(), CURLUPART_URL, text.c_str(), 0) == CURLUE_OK;
  }
  // Empty if absent.
  std::string Part(CURLUPart part, unsigned flags = 0) const {
    char* text = nullptr;
    const absl::Cleanup release = [&] { curl_free(text); };
    return curl_url_get(get(), part, &text, flags) == CURLUE_OK ? text : "";
  }
  CURLU* get() const { return url_.get(); }

 private:
  std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> url_{curl_url(), curl_url_cleanup};
};

// The type that it states is ignored, as clients often state the wrong one.
absl::StatusOr<std::string> DecodeDataUrl(std::string_view url) {
  const size_t comma = url.find(',');
  if (comma == std::string_view::npos || !absl::EndsWithIgnoreCase(url.substr(0, comma), ";base64")) {
    return BadUrl("a data URL must have the form data:TYPE;base64,DATA");
  }
  std::string bytes;
  url.remove_prefix(comma + 1);
  if (absl::Base64Unescape(url, &bytes) || absl::WebSafeBase64Unescape(url, &bytes)) return bytes;
  return BadUrl("the data URL is not valid base64");
}

absl::Status CheckHost(const Url& url, const std::vector<std::string>& hosts) {
  const std::string scheme = url.Part(CURLUPART_SCHEME),
                    host = absl::AsciiStrToLower(url.Part(CURLUPART_HOST));
  if (scheme != "http" && scheme != "https")
    return BadUrl("the URL must be a data:, http:, https: or file: one");
  const std::string with_port = absl::StrCat(host, ":", url.Part(CURLUPART_PORT, CURLU_DEFAULT_PORT));
  const bool usual_port = url.Part(CURLUPART_PORT, CURLU_NO_DEFAULT_PORT).empty();
  if (std::ranges::count(hosts, with_port) > 0 || (usual_port && std::ranges::count(hosts, host) > 0)) {
    return absl::OkStatus();
  }
  return BadUrl("this server does not fetch from ", absl::CHexEscape(with_port.substr(0, 80)),
                " (see --allowed-media-domains); send a data URL");
}

// One request, with no redirect followed.
struct Download {
  int64_t room;
  process::Interrupt interrupt;
  absl::Status status;
  std::string body;
  std::string redirect;

  absl::Status Run(const Url& url) {
    CURL* curl = curl_easy_init();
    const absl::Cleanup release = [&] { curl_easy_cleanup(curl); };
    process::TrustSystemCertificates(curl);
    curl_easy_setopt(curl, CURLOPT_CURLU, url.get());
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "mekong");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kPatienceSeconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, kPatienceSeconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, kSlowestBytesPerSecond);
    curl_easy_setopt(curl, CURLOPT_MAXFILESIZE_LARGE, curl_off_t{room + 1});  // 0 would be no limit
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Keep);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, this);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, MustStop);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, this);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    const CURLcode result = curl_easy_perform(curl);
    ABSL_RETURN_IF_ERROR(status);

    long code = 0;
    char* location = nullptr;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &code);
    curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &location);
    if (result == CURLE_FILESIZE_EXCEEDED) return TooManyMediaBytes();
    if (result == CURLE_HTTP_RETURNED_ERROR) return BadUrl("the URL's host answered with HTTP status ", code);
    if (result != CURLE_OK) return BadUrl("the URL cannot be fetched: ", curl_easy_strerror(result));
    if (location != nullptr) redirect = location;
    return absl::OkStatus();
  }

  static size_t Keep(char* data, size_t /*one*/, size_t bytes, Download* self) {
    self->body.append(data, bytes);
    return bytes;
  }
  static int MustStop(Download* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    self->status.Update(self->interrupt());
    return self->status.ok() ? 0 : 1;
  }
};

}  // namespace

absl::Status TooManyMediaBytes() {
  return BadUrl("the request's images and videos have over ", kMaxMediaFileBytes >> 20, " MiB");
}

absl::StatusOr<MediaSources> MediaSources::Create(const MediaOptions& options) {
  MediaSources sources;
  for (const std::string& host : options.allowed_hosts) {
    if (host.find_first_of("/@*?# ") != std::string::npos || !Url().Set("http://" + host)) {
      return BadUrl("--allowed-media-domains takes HOST or HOST:PORT, not ", host);
    }
    sources.hosts_.push_back(absl::AsciiStrToLower(host));
  }
  if (const fs::path& folder = options.allowed_folder; !folder.empty()) {
    ABSL_ASSIGN_OR_RETURN(process::File opened, process::File::Open(folder, O_PATH | O_DIRECTORY));
    sources.folder_.emplace(std::move(opened));
    sources.folder_names_ = {fs::absolute(folder).lexically_normal(), fs::canonical(folder)};
  }
  return sources;
}

bool MediaSources::IsInline(std::string_view url) { return absl::StartsWithIgnoreCase(url, "data:"); }

absl::StatusOr<std::string> MediaSources::Load(std::string_view text, int64_t room,
                                               process::Interrupt interrupt) const {
  if (IsInline(text)) return DecodeDataUrl(text);
  Url url;
  if (text.size() > kLongestUrl || !url.Set(std::string(text))) return BadUrl("is not a valid URL");
  if (url.Part(CURLUPART_SCHEME) == "file") return ReadLocal(url.Part(CURLUPART_PATH, CURLU_URLDECODE), room);
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    ABSL_RETURN_IF_ERROR(CheckHost(url, hosts_));
    Download download = {room, interrupt};
    ABSL_RETURN_IF_ERROR(download.Run(url));
    if (download.redirect.empty()) return std::move(download.body);
    if (!url.Set(download.redirect)) return BadUrl("the URL redirects to one that is not valid");
  }
  return BadUrl("the URL redirects more than ", kMaxRedirects, " times");
}

// The kernel keeps the whole lookup beneath the folder, whatever links it meets. Every failure reads alike,
// so that a client learns nothing of other files.
absl::StatusOr<std::string> MediaSources::ReadLocal(const fs::path& path, int64_t room) const {
  if (!folder_) return BadUrl("this server opens no files (see --allowed-local-media-path); send a data URL");
  const open_how how = {.flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, .resolve = RESOLVE_BENEATH};
  for (const fs::path& name : folder_names_) {
    const int file =
        syscall(SYS_openat2, folder_->descriptor(), path.lexically_relative(name).c_str(), &how, sizeof(how));
    const absl::Cleanup release = [&] { close(file); };
    struct stat about = {};
    if (fstat(file, &about) != 0 || !S_ISREG(about.st_mode)) continue;
    if (about.st_size > room) return TooManyMediaBytes();
    std::string bytes(about.st_size, '\0');
    if (read(file, bytes.data(), bytes.size()) == about.st_size) return bytes;
  }
  return BadUrl("the URL names no readable file within the folder that this server allows");
}

}  // namespace mekong::coordinator
