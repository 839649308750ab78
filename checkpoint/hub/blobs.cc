#include "checkpoint/hub/blobs.h"

#include <openssl/evp.h>
#include <sys/file.h>

#include <atomic>
#include <indicators/progress_bar.hpp>
#include <mutex>
#include <thread>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "process/file.h"

namespace mekong::checkpoint {
namespace {

using process::File;

namespace fs = std::filesystem;

constexpr int kConnections = 4;
constexpr int kFruitlessTries = 4;
constexpr auto kRetryPause = std::chrono::milliseconds(300);

fs::path PartialPath(const Blob& blob) { return blob.path.string() + ".incomplete"; }

int64_t SizeOrZero(const fs::path& path) {
  std::error_code error;
  const auto size = fs::file_size(path, error);
  return error ? 0 : size;
}

// A bar on a terminal, and elsewhere a line for every tenth. Small downloads are not shown.
class Progress {
 public:
  Progress(bool wanted, std::string title, const std::vector<Blob>& blobs) : title_(std::move(title)) {
    for (const Blob& blob : blobs) total_ += blob.remote.bytes;
    shown_ = wanted && total_ >= 1 << 20;
    done_.resize(blobs.size());
    bar_.set_option(indicators::option::PrefixText("Downloading " + title_ + " "));
  }
  ~Progress() {
    if (terminal_ && percent_ >= 0 && percent_ < 100) std::cerr << '\n';
  }

  void Set(size_t blob, int64_t bytes) {
    if (!shown_) return;
    const std::lock_guard lock(mutex_);
    sum_ += bytes - std::exchange(done_[blob], bytes);
    const int step = terminal_ ? 1 : 10, percent = 100 * sum_ / total_ / step * step;
    if (percent <= percent_) return;
    percent_ = percent;
    const std::string amount = absl::StrFormat("%d%% of %.0f MB", percent, total_ / 1e6);
    if (terminal_) {
      bar_.set_option(indicators::option::PostfixText(amount));
      bar_.set_progress(percent);
    } else {
      absl::FPrintF(stderr, "Downloading %s: %s\n", title_, amount);
    }
  }

 private:
  const std::string title_;
  const bool terminal_ = isatty(STDERR_FILENO) != 0;
  bool shown_;
  int64_t total_ = 0;
  std::mutex mutex_;
  std::vector<int64_t> done_;
  int64_t sum_ = 0;
  int percent_ = -1;
  indicators::ProgressBar bar_{indicators::option::BarWidth(20), indicators::option::Stream(std::cerr)};
};

absl::StatusOr<std::string> Sha256(const File& file) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr);
  std::vector<char> buffer(1 << 20);
  for (int64_t offset = 0, size = file.Size(); offset < size; offset += buffer.size()) {
    const int64_t bytes = std::min<int64_t>(buffer.size(), size - offset);
    ABSL_RETURN_IF_ERROR(file.Read(offset, bytes, buffer.data()));
    EVP_DigestUpdate(context.get(), buffer.data(), bytes);
  }
  std::string digest(32, '\0');
  EVP_DigestFinal_ex(context.get(), reinterpret_cast<unsigned char*>(digest.data()), nullptr);
  return absl::BytesToHexString(digest);
}

// Goes on for as long as the tries bring new bytes.
absl::Status Complete(const HubSettings& hub, const Blob& blob, const File& file,
                      absl::FunctionRef<void(int64_t)> report) {
  const auto write = [&](int64_t offset, std::string_view bytes) -> absl::Status {
    if (offset + bytes.size() > blob.remote.bytes)
      return absl::DataLossError("it is longer than the hub said");
    ABSL_RETURN_IF_ERROR(file.Write(offset, bytes));
    report(offset + bytes.size());
    return absl::OkStatus();
  };
  for (int fruitless = 0; file.Size() < blob.remote.bytes;) {
    std::this_thread::sleep_for(kRetryPause * fruitless * fruitless);
    const int64_t before = file.Size();
    absl::Status status = HubRead(hub, blob.url_path, before, write);
    if (status.ok()) status = absl::UnavailableError("it is shorter than the hub said");
    fruitless = file.Size() > before ? 0 : fruitless + 1;
    if (!absl::IsUnavailable(status) || fruitless == kFruitlessTries) return status;
  }
  return absl::OkStatus();
}

absl::Status Download(const HubSettings& hub, const Blob& blob, absl::FunctionRef<void(int64_t)> report) {
  ABSL_ASSIGN_OR_RETURN(const File lock, File::Open(blob.lock, O_RDWR | O_CREAT));
  // Where a file system has no locks, two processes write the same bytes to the same places.
  if (flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    LOG(WARNING) << "waiting for another process to download " << blob.name;
    while (flock(lock.descriptor(), LOCK_EX) != 0 && errno == EINTR) continue;
  }
  std::error_code error;
  if (fs::exists(blob.path, error)) return absl::OkStatus();

  ABSL_ASSIGN_OR_RETURN(const File file, File::Open(PartialPath(blob), O_RDWR | O_CREAT));
  ABSL_RETURN_IF_ERROR(Complete(hub, blob, file, report));
  bool intact = file.Size() == blob.remote.bytes;
  if (intact && blob.remote.etag.size() == 64) {  // a large file's tag is its SHA-256
    ABSL_ASSIGN_OR_RETURN(const std::string digest, Sha256(file));
    intact = digest == blob.remote.etag;
  }
  if (!intact) {
    fs::remove(PartialPath(blob), error);
    return absl::DataLossError("it does not match its checksum, and was discarded: try again");
  }
  fs::rename(PartialPath(blob), blob.path, error);
  return absl::ErrnoToStatus(error.value(), "cannot create " + blob.path.string());
}

absl::Status CheckSpace(const std::vector<Blob>& blobs) {
  int64_t needed = 0;
  for (const Blob& blob : blobs) {
    needed += blob.remote.bytes - std::max(SizeOrZero(blob.path), SizeOrZero(PartialPath(blob)));
  }
  const fs::path folder = blobs.front().path.parent_path();
  std::error_code ignored;
  const double available = fs::space(folder, ignored).available;
  if (needed <= available) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("it needs %.1f GB, and %s has %.1f GB free; HF_HOME moves the cache", needed / 1e9,
                      folder.string(), available / 1e9));
}

}  // namespace

absl::Status DownloadBlobs(const HubSettings& hub, const std::string& title, const std::vector<Blob>& blobs) {
  if (blobs.empty()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(CheckSpace(blobs));
  Progress progress(hub.progress, title, blobs);
  std::vector<absl::Status> results(blobs.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < blobs.size(); i = next++) {
      results[i] = Download(hub, blobs[i], [&](int64_t bytes) { progress.Set(i, bytes); });
      if (results[i].ok()) {
        progress.Set(i, blobs[i].remote.bytes);
      } else {
        next = blobs.size();
      }
    }
  };
  {
    std::jthread threads[kConnections];
    for (std::jthread& thread : threads) thread = std::jthread(work);
  }
  for (size_t i = 0; i < blobs.size(); ++i) {
    if (!results[i].ok()) return {results[i].code(), absl::StrCat(blobs[i].name, ": ", results[i].message())};
  }
  return absl::OkStatus();
}

}  // namespace mekong::checkpoint
