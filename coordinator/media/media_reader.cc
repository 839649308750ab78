#include "coordinator/media/media_reader.h"

#include <openssl/sha.h>

#include <algorithm>
#include <deque>
#include <ranges>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "coordinator/media/budget.h"
#include "coordinator/media/image_file.h"
#include "coordinator/media/processor_config.h"
#include "coordinator/media/resize.h"
#include "coordinator/media/sources.h"
#include "coordinator/media/video_file.h"

namespace mekong::coordinator {
namespace {

using v1::Attachment;

constexpr int kPairFrames = 2;
constexpr double kListedFramesPerSecond = 2;
constexpr int kLatestSecond = 10'000'000;

absl::Status Unfit(const auto&... cause) { return absl::InvalidArgumentError(absl::StrCat(cause...)); }

absl::Status Within(std::string_view field, const absl::Status& status) {
  return status.ok() ? status : absl::Status(status.code(), absl::StrCat(field, ": ", status.message()));
}

absl::Status CheckExtent(Extent extent, int64_t max_pixels) {
  const auto [shorter, longer] = std::minmax(extent.width, extent.height);
  const std::string size = absl::StrCat("it has ", extent.width, " x ", extent.height, " pixels");
  if (extent.Area() > max_pixels)
    return Unfit(size, ", and the limit is ", max_pixels / 1'000'000, " million");
  if (shorter < 1 || longer > int64_t{kMaxAspectRatio} * shorter) {
    return Unfit(size, ", and its aspect ratio must be at most ", kMaxAspectRatio);
  }
  return absl::OkStatus();
}

// Equal only for equal pixels, in one shape and of one kind.
std::string KeyOf(const PromptMedium& medium) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const uint8_t*>(medium.pixels.data()), medium.pixels.size(),
         reinterpret_cast<uint8_t*>(digest.data()));
  const wire::Medium& layout = medium.layout;
  return absl::StrFormat("%s%08x%08x%08x", digest, layout.rows(), layout.columns(), layout.placeholder());
}

// What all requests share.
struct Setting {
  wire::ModelShape::Vision vision;
  const Tokenizer& tokenizer;
  int max_model_len;
  ProcessorConfig config;
  MediaSources sources;
};

// One attachment, on its way from bytes to media.
struct Item {
  std::string field;
  const Attachment* attachment;
  std::vector<std::string_view> files;  // one, or one a frame
  std::vector<int> chosen_frames;       // of a video file
  std::vector<double> seconds;          // of each frame; none for an image
  Extent fitted;
  int frames_decoded = 0;
  std::vector<PromptMedium> media;

  bool IsImage() const { return attachment->has_image(); }
  int Frames() const { return IsImage() ? 1 : seconds.size(); }
};

// One request's attachments. Call Survey for each, then Decode for each, and then Splice.
class Reading {
 public:
  Reading(const Setting& setting, Budget& decoding, process::Interrupt interrupt)
      : setting_(setting), decoding_(decoding), interrupt_(interrupt) {}

  int64_t tokens() const { return tokens_; }
  int64_t pixel_bytes() const { return pixel_bytes_; }

  absl::Status Survey(Item& item) {
    const Attachment& attachment = *item.attachment;
    ABSL_ASSIGN_OR_RETURN(const Extent extent, attachment.has_image() ? SurveyImage(attachment.image(), item)
                                               : attachment.has_video()
                                                   ? SurveyVideo(attachment.video(), item)
                                                   : SurveyFrames(attachment.frames(), item));
    ABSL_RETURN_IF_ERROR(Fit(extent, item));
    tokens_ += (item.Frames() + 1) / kPairFrames * item.fitted.Area() / kTokenPixels;
    pixel_bytes_ += item.Frames() * item.fitted.Area() * Picture::kChannels;
    return absl::OkStatus();
  }

  absl::Status Decode(Item& item) {
    const auto add = [&](Picture frame) { return AddFrame(std::move(frame), item); };
    if (item.attachment->has_video()) return DecodeVideo(item.files[0], item.chosen_frames, interrupt_, add);
    for (const std::string_view file : item.files) {
      ABSL_ASSIGN_OR_RETURN(const Extent extent, MeasureImage(file));
      Budget::Lease lease;
      while (lease == nullptr) {
        ABSL_RETURN_IF_ERROR(interrupt_());
        lease = decoding_.Borrow(extent.Area(), absl::Milliseconds(100));
      }
      ABSL_ASSIGN_OR_RETURN(Picture frame, DecodeImage(file));
      ABSL_RETURN_IF_ERROR(add(std::move(frame)));
    }
    return absl::OkStatus();
  }

  // Appends what replaces the item's placeholder. Each pair of a video's frames comes after its time.
  absl::Status Splice(Item& item, Prompt& prompt) const {
    std::vector<int32_t>& tokens = prompt.tokens;
    int frame = 0;
    for (PromptMedium& medium : item.media) {
      if (!item.IsImage()) {
        const double time =
            (item.seconds[frame] + item.seconds[std::min(frame + 1, item.frames_decoded - 1)]) / 2;
        frame += kPairFrames;
        ABSL_ASSIGN_OR_RETURN(const auto stamp,
                              setting_.tokenizer.Encode(absl::StrFormat("<%.1f seconds>", time)));
        tokens.insert(tokens.end(), stamp.begin(), stamp.end());
        tokens.push_back(setting_.vision.start_token());
      }
      medium.layout.set_position(tokens.size());
      medium.layout.set_key(KeyOf(medium));
      tokens.insert(tokens.end(), medium.Tokens(), medium.layout.placeholder());
      if (!item.IsImage()) tokens.push_back(setting_.vision.end_token());
      prompt.media.push_back(std::move(medium));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Load(const Attachment::File& file, Item& item) {
    ABSL_RETURN_IF_ERROR(interrupt_());
    if (file.has_url()) {
      ABSL_ASSIGN_OR_RETURN(loaded_.emplace_back(),
                            setting_.sources.Load(file.url(), file_room_, interrupt_));
    }
    file_room_ -= std::ssize(item.files.emplace_back(file.has_url() ? loaded_.back() : file.data()));
    if (item.files.back().empty()) return Unfit("the file is empty");
    return file_room_ < 0 ? TooManyMediaBytes() : absl::OkStatus();
  }

  absl::StatusOr<Extent> SurveyImage(const Attachment::File& file, Item& item) {
    ABSL_RETURN_IF_ERROR(Load(file, item));
    ABSL_ASSIGN_OR_RETURN(const Extent extent, MeasureImage(item.files.back()));
    ABSL_RETURN_IF_ERROR(CheckExtent(extent, kMaxImagePixels));
    source_pixels_ += extent.Area();
    if (source_pixels_ <= kMaxRequestPixels) return extent;
    return Unfit("the request's images have over ", kMaxRequestPixels / 1'000'000, " million pixels");
  }

  absl::StatusOr<Extent> SurveyVideo(const Attachment::File& file, Item& item) {
    ABSL_RETURN_IF_ERROR(Load(file, item));
    ABSL_ASSIGN_OR_RETURN(const VideoOutline outline, OutlineVideo(item.files.back(), interrupt_));
    ABSL_RETURN_IF_ERROR(CheckExtent(outline.extent, kMaxFramePixels));
    if (outline.extent.Area() * std::ssize(outline.seconds) > kMaxVideoPixels) {
      return Unfit("its ", outline.seconds.size(), " frames have over ", kMaxVideoPixels / 1'000'000'000,
                   " billion pixels");
    }
    item.chosen_frames =
        setting_.config.video.ChooseFrames(outline.seconds.size(), outline.frames_per_second);
    for (const int index : item.chosen_frames) item.seconds.push_back(outline.seconds[index]);
    return outline.extent;
  }

  absl::StatusOr<Extent> SurveyFrames(const Attachment::Frames& frames, Item& item) {
    if (frames.images().empty() || frames.images_size() > kMaxListedFrames) {
      return Unfit("must be an image, a video, or a list of 1 to ", kMaxListedFrames, " frames");
    }
    item.seconds.assign(frames.seconds().begin(), frames.seconds().end());
    for (int i = 0; frames.seconds().empty() && i < frames.images_size(); ++i) {
      item.seconds.push_back(i / kListedFramesPerSecond);
    }
    const auto in_range = [](double time) { return time >= 0 && time <= kLatestSecond; };
    if (item.Frames() != frames.images_size() || !std::ranges::all_of(item.seconds, in_range) ||
        !std::ranges::is_sorted(item.seconds)) {
      return Unfit("there must be one timestamp a frame, in order, from 0 to ", kLatestSecond, " seconds");
    }
    std::vector<Extent> extents;
    for (const Attachment::File& file : frames.images()) {
      const absl::StatusOr<Extent> extent = SurveyImage(file, item);
      if (!extent.ok()) return Within(absl::StrCat("frame ", extents.size()), extent.status());
      extents.push_back(*extent);
    }
    return extents.front();
  }

  absl::Status Fit(Extent extent, Item& item) const {
    const ProcessorConfig& config = setting_.config;
    item.fitted = item.IsImage() ? config.image.Fit(extent) : config.video.Fit(extent, item.Frames());
    if (item.fitted.Area() / kTokenPixels <= setting_.vision.max_tokens()) return absl::OkStatus();
    return Unfit("it would take over ", setting_.vision.max_tokens(), " tokens a frame");
  }

  // Workers repeat a frame that is alone in its medium.
  absl::Status AddFrame(Picture frame, Item& item) const {
    if (item.frames_decoded == 0) {  // only now is it known which way is up
      ABSL_RETURN_IF_ERROR(CheckExtent(frame, kMaxImagePixels));
      ABSL_RETURN_IF_ERROR(Fit(frame, item));
    }
    if (item.frames_decoded++ % kPairFrames == 0) {
      const ProcessorConfig& config = setting_.config;
      const Processor& processor =
          item.IsImage() ? static_cast<const Processor&>(config.image) : config.video;
      wire::Medium& layout = item.media.emplace_back().layout;
      layout.set_rows(item.fitted.height / kTokenSide);
      layout.set_columns(item.fitted.width / kTokenSide);
      layout.set_placeholder(item.IsImage() ? setting_.vision.image_token() : setting_.vision.video_token());
      layout.mutable_mean()->Add(processor.mean.begin(), processor.mean.end());
      layout.mutable_deviation()->Add(processor.deviation.begin(), processor.deviation.end());
    }
    const Picture resized = Resize(std::move(frame), item.fitted);
    item.media.back().pixels.append(reinterpret_cast<const char*>(resized.rgb.data()), resized.rgb.size());
    return absl::OkStatus();
  }

  const Setting& setting_;
  Budget& decoding_;
  process::Interrupt interrupt_;

  std::deque<std::string> loaded_;  // what URLs gave
  int64_t file_room_ = kMaxMediaFileBytes;
  int64_t source_pixels_ = 0;
  int64_t tokens_ = 0;
  int64_t pixel_bytes_ = 0;
};

class Reader final : public MediaReader {
 public:
  explicit Reader(Setting setting) : setting_(std::move(setting)) {}

  absl::StatusOr<Prompt> Expand(const v1::Chat& chat, ChatPrompt rendered,
                                process::Interrupt interrupt) override {
    const auto check = [&, deadline = absl::Now() + absl::Seconds(kMaxMediaSeconds)] {
      return absl::Now() < deadline
                 ? interrupt()
                 : Unfit("reading the attachments took over ", kMaxMediaSeconds, " seconds");
    };
    ABSL_ASSIGN_OR_RETURN(std::vector<Item> items, ListItems(chat, rendered));
    Reading reading(setting_, decoding_, check);
    for (Item& item : items) {
      ABSL_RETURN_IF_ERROR(Within(item.field, reading.Survey(item)));
      ABSL_RETURN_IF_ERROR(CheckRoom(rendered.tokens.size() - items.size(), reading));
    }
    Prompt prompt = {{.reply = std::move(rendered.reply)}};
    prompt.media_lease = held_.Borrow(reading.pixel_bytes(), absl::ZeroDuration());
    if (prompt.media_lease == nullptr) {
      return absl::ResourceExhaustedError("too many images and videos are being served; try again later");
    }
    for (Item& item : items) ABSL_RETURN_IF_ERROR(Within(item.field, reading.Decode(item)));

    auto item = items.begin();
    for (int position = 0; position < rendered.tokens.size(); ++position) {
      if (std::ranges::count(rendered.forks, position) > 0) prompt.forks.push_back(prompt.tokens.size());
      if (IsPlaceholder(rendered.tokens[position])) {
        ABSL_RETURN_IF_ERROR(reading.Splice(*item++, prompt));
      } else {
        prompt.tokens.push_back(rendered.tokens[position]);
      }
    }
    // Another question about the same media is likely.
    const int end = prompt.media.back().End();
    prompt.forks.insert(std::ranges::upper_bound(prompt.forks, end), end);
    return prompt;
  }

 private:
  bool IsPlaceholder(int32_t token) const {
    return token == setting_.vision.image_token() || token == setting_.vision.video_token();
  }

  absl::StatusOr<std::vector<Item>> ListItems(const v1::Chat& chat, const ChatPrompt& rendered) const {
    std::vector<Item> items;
    for (int i = 0; i < chat.messages_size(); ++i) {
      for (int j = 0; j < chat.messages(i).attachments_size(); ++j) {
        items.push_back(
            {absl::StrCat("messages[", i, "].attachments[", j, "]"), &chat.messages(i).attachments(j)});
      }
    }
    auto placeholders =
        rendered.tokens | std::views::filter([&](int32_t token) { return IsPlaceholder(token); });
    const auto is_image = [&](int32_t token) { return token == setting_.vision.image_token(); };
    if (std::ranges::equal(items, placeholders, {}, &Item::IsImage, is_image)) return items;
    return Unfit("messages: this model's chat template does not give each image and video its place");
  }

  absl::Status CheckRoom(int text_tokens, const Reading& reading) const {
    if (text_tokens + reading.tokens() > setting_.max_model_len) {
      return Unfit("messages: this model's maximum context length is ", setting_.max_model_len,
                   " tokens, and with its images and videos the prompt has at least ",
                   text_tokens + reading.tokens(), "; send fewer or smaller ones (see --max-image-tokens)");
    }
    if (reading.pixel_bytes() <= kMaxHeldPixelBytes) return absl::OkStatus();
    return Unfit("messages: the images and videos take over ", kMaxHeldPixelBytes >> 30, " GiB once resized");
  }

  const Setting setting_;
  Budget decoding_{kMaxImagePixels};  // of the image files being decoded
  Budget held_{kMaxHeldPixelBytes};
};

}  // namespace

MediaWork MediaWorkOf(const v1::Chat& chat) {
  const auto is_elsewhere = [](const Attachment::File& file) {
    return file.has_url() && !MediaSources::IsInline(file.url());
  };
  MediaWork work = MediaWork::kNone;
  for (const v1::Message& message : chat.messages()) {
    for (const Attachment& attachment : message.attachments()) {
      if (attachment.has_video() || is_elsewhere(attachment.image()) ||
          std::ranges::any_of(attachment.frames().images(), is_elsewhere)) {
        return MediaWork::kSlow;
      }
      work = MediaWork::kQuick;
    }
  }
  return work;
}

absl::StatusOr<std::unique_ptr<MediaReader>> MediaReader::Create(const checkpoint::Location& location,
                                                                 const wire::ModelShape::Vision& vision,
                                                                 const Tokenizer& tokenizer,
                                                                 int max_model_len,
                                                                 const MediaOptions& options) {
  const int max_tokens = std::min(options.max_image_tokens.value_or(INT32_MAX), vision.max_tokens());
  ABSL_ASSIGN_OR_RETURN(ProcessorConfig config, ReadProcessorConfig(location, max_tokens));
  ABSL_ASSIGN_OR_RETURN(MediaSources sources, MediaSources::Create(options));
  return std::make_unique<Reader>(
      Setting{vision, tokenizer, max_model_len, std::move(config), std::move(sources)});
}

}  // namespace mekong::coordinator
