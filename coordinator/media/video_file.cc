#include "coordinator/media/video_file.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "coordinator/media/options.h"
#include "coordinator/text/utf8.h"

namespace mekong::coordinator {
namespace {

constexpr process::Bounds kFfmpegBounds = {.cpu_seconds = 2 * kMaxMediaSeconds,
                                           .memory_bytes = int64_t{2} << 30};
// It reads its standard input alone, and in no format that can name other files, as playlists do.
constexpr char kInputFlags[] =
    "-v error -protocol_whitelist fd -format_whitelist mov,matroska,avi,mpegts,mpeg,flv,ogg,gif -threads 2";

absl::Status BadVideo(const auto&... cause) {
  return absl::InvalidArgumentError(absl::StrCat("the video ", cause...));
}

// No word of `command` has a space in it.
absl::Status RunFfmpeg(std::string_view command, std::string_view file, process::Interrupt interrupt,
                       absl::FunctionRef<absl::Status(std::string_view)> take) {
  const absl::Status status =
      process::RunConfined(absl::StrSplit(command, ' '), file, kFfmpegBounds, interrupt, take);
  if (absl::IsNotFound(status)) {
    return absl::FailedPreconditionError(
        absl::StrCat("video files need FFmpeg 6 or later on the server, where ", status.message(),
                     "; a list of frames needs none"));
  }
  return absl::IsAborted(status)
             ? BadVideo("cannot be decoded as MP4, MOV, Matroska, WebM, AVI, MPEG, FLV, Ogg or GIF (",
                        ToValidUtf8(status.message()), ")")
             : status;
}

// Keeps the container's rate if the frames follow it. Screen recordings, for one, do not.
void SettleTimes(bool all_stamped, VideoOutline& outline) {
  constexpr double kSlack = 0.1, kUsualRate = 24;
  std::vector<double>& seconds = outline.seconds;
  double& rate = outline.frames_per_second;
  if (!std::isfinite(rate) || rate < 0.001) rate = kUsualRate;
  std::ranges::sort(seconds);
  const double start = seconds.front();
  bool steady = true;
  for (int i = 0; i < seconds.size(); ++i) steady &= std::abs((seconds[i] -= start) - i / rate) <= kSlack;
  if (all_stamped && !steady && seconds.back() > 0) {
    rate = (seconds.size() - 1) / seconds.back();
  } else {
    for (int i = 0; i < seconds.size(); ++i) seconds[i] = i / rate;
  }
}

// True of frame n if it is among `indices`. A search tree, since FFmpeg limits an expression's depth.
std::string Selection(std::span<const int> indices) {
  if (indices.size() == 1) return absl::StrCat("eq(n,", indices[0], ")");
  const size_t half = indices.size() / 2;
  return absl::StrCat("if(lt(n,", indices[half], "),", Selection(indices.first(half)), ",",
                      Selection(indices.subspan(half)), ")");
}

// Cuts a stream of PPM files into pictures.
class FrameStream {
 public:
  absl::Status Add(std::string_view bytes, absl::FunctionRef<absl::Status(Picture)> take) {
    while (!bytes.empty()) {
      if (!frame_) {
        header_ += bytes.front();
        bytes.remove_prefix(1);
        ABSL_RETURN_IF_ERROR(ReadHeader());
        continue;
      }
      const size_t count =
          bytes.copy(reinterpret_cast<char*>(&frame_->rgb[filled_]), frame_->rgb.size() - filled_);
      bytes.remove_prefix(count);
      filled_ = (filled_ + count) % frame_->rgb.size();
      if (filled_ > 0) break;
      ABSL_RETURN_IF_ERROR(take(std::exchange(frame_, std::nullopt).value()));
    }
    return absl::OkStatus();
  }

 private:
  // "P6\nWIDTH HEIGHT\n255\n"
  absl::Status ReadHeader() {
    constexpr size_t kLongestHeader = 32;
    if (!header_.ends_with("\n255\n") && header_.size() < kLongestHeader) return absl::OkStatus();
    const std::vector<std::string> words = absl::StrSplit(std::exchange(header_, {}), absl::ByAnyChar(" \n"));
    Extent extent;
    if (words.size() < 3 || !absl::SimpleAtoi(words[1], &extent.width) ||
        !absl::SimpleAtoi(words[2], &extent.height) || extent.width < 1 || extent.height < 1 ||
        extent.Area() > kMaxFramePixels) {
      return BadVideo("has a frame of an unusable size");
    }
    frame_.emplace(extent);
    return absl::OkStatus();
  }

  std::string header_;
  std::optional<Picture> frame_;
  size_t filled_ = 0;
};

}  // namespace

absl::StatusOr<VideoOutline> OutlineVideo(std::string_view file, process::Interrupt interrupt) {
  constexpr size_t kMaxReportBytes = size_t{64} * kMaxVideoFrames;
  absl::Status too_long = BadVideo("has over ", kMaxVideoFrames, " frames");
  const std::string command =
      absl::StrCat("ffprobe ", kInputFlags, " -select_streams V:0 -of csv -show_entries ",
                   "packet=pts_time,flags:stream=width,height,avg_frame_rate fd:");
  std::string report;
  ABSL_RETURN_IF_ERROR(RunFfmpeg(command, file, interrupt, [&](std::string_view bytes) {
    return report.append(bytes).size() <= kMaxReportBytes ? absl::OkStatus() : too_long;
  }));

  VideoOutline outline;
  bool all_stamped = true, cut_short = false;
  for (const std::string_view line : absl::StrSplit(report, '\n')) {
    const std::vector<std::string_view> cells =
        absl::StrSplit(line, absl::ByAnyChar(line.starts_with("stream") ? ",/" : ","));
    const auto number = [&](size_t cell) {
      double value = 0;
      return cell < cells.size() && absl::SimpleAtod(cells[cell], &value) && std::isfinite(value) ? value : 0;
    };
    // A packet flagged D lies outside a trimmed file's edit list, and one flagged C is incomplete.
    if (cells[0] == "packet" && cells.size() > 2 && !absl::StrContains(cells[2], 'D')) {
      outline.seconds.push_back(number(1));
      all_stamped &= cells[1] != "N/A";
      cut_short = absl::StrContains(cells[2], 'C');
    } else if (cells[0] == "stream") {
      outline.extent = Extent(number(1), number(2));
      outline.frames_per_second = number(3) / number(4);
    }
  }
  if (outline.seconds.empty() || outline.extent.Area() <= 0) return BadVideo("has no frames");
  if (cut_short) return BadVideo("is cut short");
  if (outline.seconds.size() > kMaxVideoFrames) return too_long;
  SettleTimes(all_stamped, outline);
  return outline;
}

absl::Status DecodeVideo(std::string_view file, const std::vector<int>& indices, process::Interrupt interrupt,
                         absl::FunctionRef<absl::Status(Picture)> take) {
  const std::string command = absl::StrCat(
      "ffmpeg -nostdin -filter_threads 1 ", kInputFlags, " -max_pixels ", kMaxFramePixels,
      " -reinit_filter 0 -i fd: -map 0:V:0 -vf select='", Selection(indices), "' -frames:v ", indices.size(),
      " -fps_mode passthrough -threads 1 -pix_fmt rgb24 -c:v ppm -f image2pipe pipe:1");
  FrameStream stream;
  size_t frames = 0;
  const auto take_frame = [&](Picture frame) {
    return ++frames <= indices.size() ? take(std::move(frame)) : BadVideo("gave too many frames");
  };
  ABSL_RETURN_IF_ERROR(RunFfmpeg(command, file, interrupt,
                                 [&](std::string_view bytes) { return stream.Add(bytes, take_frame); }));
  if (frames > 0 && frames + 1 >= indices.size()) return absl::OkStatus();
  return BadVideo("is damaged: only ", frames, " of the ", indices.size(), " frames needed could be decoded");
}

}  // namespace mekong::coordinator
