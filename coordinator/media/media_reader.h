// A chat's attachments in; pixels, and the tokens that stand for them, out.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/container.h"
#include "coordinator/engine/prompt_media.h"
#include "coordinator/media/options.h"
#include "coordinator/text/chat_template.h"
#include "process/confined.h"
#include "proto/inference.pb.h"
#include "proto/model.pb.h"

namespace mekong::coordinator {

struct Prompt : ChatPrompt {
  std::vector<PromptMedium> media;
  std::shared_ptr<const void> media_lease;  // their share of kMaxHeldPixelBytes
};

// What reading a chat's attachments takes. Slow ones have a video file, or a file that is not in the request.
enum class MediaWork { kNone, kQuick, kSlow };
MediaWork MediaWorkOf(const v1::Chat& chat);

// Thread-safe. It must outlive the leases that it gives, and `tokenizer` must outlive it.
class MediaReader {
 public:
  static absl::StatusOr<std::unique_ptr<MediaReader>> Create(const checkpoint::Location& location,
                                                             const wire::ModelShape::Vision& vision,
                                                             const Tokenizer& tokenizer, int max_model_len,
                                                             const MediaOptions& options);
  virtual ~MediaReader() = default;

  // `rendered` is `chat` with one placeholder for each attachment. Every header is checked against the limits
  // before anything is decoded. It blocks, for up to kMaxMediaSeconds.
  virtual absl::StatusOr<Prompt> Expand(const v1::Chat& chat, ChatPrompt rendered,
                                        process::Interrupt interrupt) = 0;
};

}  // namespace mekong::coordinator
