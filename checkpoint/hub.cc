#include "checkpoint/hub.h"

#include <algorithm>
#include <set>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "checkpoint/config.h"
#include "checkpoint/hub_blobs.h"
#include "checkpoint/hub_client.h"
#include "checkpoint/json_file.h"
#include "checkpoint/safetensors.h"

namespace mekong::checkpoint {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

constexpr const char* kSmallFiles[] = {"generation_config.json",
                                       "tokenizer.json",
                                       "tokenizer_config.json",
                                       "chat_template.jinja",
                                       "chat_template.json",
                                       "processor_config.json",
                                       "preprocessor_config.json",
                                       "video_preprocessor_config.json",
                                       kIndexFile};

// Safe as one part of a path or a URL.
bool IsWord(std::string_view text) {
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.'; };
  return !text.empty() && text.size() <= 128 && text[0] != '.' && std::ranges::all_of(text, allowed);
}

bool IsWords(std::string_view text, size_t most) {
  const std::vector<std::string_view> words = absl::StrSplit(text, '/');
  return words.size() <= most && std::ranges::all_of(words, IsWord);
}

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

absl::Status MakeFolder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  return absl::ErrnoToStatus(error.value(), "cannot create " + path.string());
}

// CACHE/models--OWNER--NAME holds blobs/ETAG, links to them in snapshots/COMMIT, and commits in
// refs/REVISION.
class Repository {
 public:
  Repository(HubSettings hub, std::string_view id, const LocateOptions& options)
      : hub_(std::move(hub)),
        id_(id),
        options_(options),
        folder_(hub_.cache / ("models--" + absl::StrReplaceAll(id, {{"/", "--"}}))),
        ref_(folder_ / "refs" / options.revision) {}

  absl::StatusOr<fs::path> Fetch() {
    absl::Status listed =
        hub_.offline ? absl::UnavailableError("HF_HUB_OFFLINE is set, and the cache lacks it") : List();
    if (!listed.ok()) {
      commit_ = absl::StripAsciiWhitespace(ReadFile(ref_).value_or(options_.revision));
      if (!IsWord(commit_) || !IsCached()) return listed;
      if (!hub_.offline) LOG(WARNING) << "using the cached copy of " << id_ << ", as " << listed.message();
      return Snapshot();
    }
    ABSL_RETURN_IF_ERROR(Download({"config.json"}));
    if (!options_.config_only) {
      ABSL_RETURN_IF_ERROR(DownloadModel());
    }
    // A look at the config must not turn the revision away from a snapshot that has weights.
    if (!options_.config_only || !Exists(ref_)) {
      ABSL_RETURN_IF_ERROR(WriteRef());
    }
    return Snapshot();
  }

 private:
  fs::path Snapshot() const { return folder_ / "snapshots" / commit_; }

  bool IsCached() const {
    return Exists(Snapshot() / "config.json") &&
           (options_.config_only || Exists(Snapshot() / kWeightsFile) || Exists(Snapshot() / kIndexFile));
  }

  absl::Status List() {
    ABSL_ASSIGN_OR_RETURN(const std::string text, HubText(hub_, absl::StrCat("api/models/", id_, "/revision/",
                                                                             UrlEscape(options_.revision))));
    ABSL_ASSIGN_OR_RETURN(const JsonObject listing, JsonObject::Parse(text, "the hub's answer"));
    commit_ = listing.Text("sha");
    if (!IsWord(commit_)) listing.Refuse("sha", "must be a commit");
    for (const JsonObject& file : listing.Objects("siblings")) files_.insert(file.Text("rfilename"));
    return listing.status();
  }

  // The weights come last, once the rest shows that they can be served.
  absl::Status DownloadModel() {
    ABSL_RETURN_IF_ERROR(ReadConfig(Snapshot()).status());
    if (!files_.contains(kWeightsFile) && !files_.contains(kIndexFile)) {
      return absl::NotFoundError("it has no safetensors weights");
    }
    Names small;
    for (const char* name : kSmallFiles) {
      if (files_.contains(name)) small.insert(name);
    }
    ABSL_RETURN_IF_ERROR(Download(small));
    ABSL_ASSIGN_OR_RETURN(const Names weights, WeightFiles(Snapshot(), files_.contains(kWeightsFile)));
    return Download(weights);
  }

  absl::Status Download(const Names& names) {
    const fs::path locks = hub_.cache / ".locks" / folder_.filename();
    std::vector<Blob> blobs;
    for (const std::string& name : names) {
      if (Exists(Snapshot() / name)) continue;
      if (!files_.contains(name)) return absl::NotFoundError(absl::StrCat("it has no file ", Quoted(name)));
      const std::string url_path = absl::StrCat(id_, "/resolve/", commit_, "/", UrlEscape(name));
      ABSL_ASSIGN_OR_RETURN(const RemoteFile remote, HubStat(hub_, url_path));
      if (!IsWord(remote.etag)) return absl::UnknownError("the hub gave the tag " + Quoted(remote.etag));
      blobs.push_back(
          {name, url_path, remote, folder_ / "blobs" / remote.etag, locks / (remote.etag + ".lock")});
    }
    if (blobs.empty()) return absl::OkStatus();

    for (const fs::path& folder : {locks, folder_ / "blobs", Snapshot()})
      ABSL_RETURN_IF_ERROR(MakeFolder(folder));
    ABSL_RETURN_IF_ERROR(DownloadBlobs(hub_, id_, blobs));
    for (const Blob& blob : blobs) {
      const fs::path link = Snapshot() / blob.name;
      std::error_code error;
      fs::create_symlink(fs::path("../../blobs") / blob.remote.etag, link, error);
      if (!Exists(link)) return absl::ErrnoToStatus(error.value(), "cannot create " + link.string());
    }
    return absl::OkStatus();
  }

  absl::Status WriteRef() const {
    if (options_.revision == commit_ || ReadFile(ref_).value_or("") == commit_) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(MakeFolder(ref_.parent_path()));
    // Every commit has the same length, so a reader never finds the file empty or cut.
    ABSL_ASSIGN_OR_RETURN(const File file, File::Open(ref_, O_WRONLY | O_CREAT));
    return file.Write(0, commit_);
  }

  const HubSettings hub_;
  const std::string id_;
  const LocateOptions& options_;
  const fs::path folder_;
  const fs::path ref_;
  std::string commit_;
  Names files_;
};

}  // namespace

bool IsHubId(std::string_view text) { return IsWords(text, 2) && text.find("--") == text.npos; }

absl::StatusOr<fs::path> FetchFromHub(std::string_view id, const LocateOptions& options) {
  if (!IsWords(options.revision, 8)) {
    return absl::InvalidArgumentError(Quoted(options.revision) + " is not a branch, a tag or a commit");
  }
  ABSL_ASSIGN_OR_RETURN(HubSettings hub, HubSettingsFromEnvironment());
  return Repository(std::move(hub), id, options).Fetch();
}

}  // namespace mekong::checkpoint
