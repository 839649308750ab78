// read_media CHECKPOINT: reads one serialised Attachment, and writes the pixels that workers would get, each
// medium's after a line of "ROWS COLUMNS BYTES MEAN... DEVIATION...".
#include <iostream>

#include "absl/log/check.h"
#include "absl/strings/str_join.h"
#include "checkpoint/checkpoint.h"
#include "coordinator/media/media_reader.h"

int main(int argc, char** argv) {
  using mekong::coordinator::MediaReader;
  using mekong::coordinator::Tokenizer;
  QCHECK_EQ(argc, 2);
  const auto vision = mekong::checkpoint::Open(argv[1]).value().shape.vision();
  const auto tokenizer = Tokenizer::Load(argv[1]).value();
  const auto reader = MediaReader::Create(argv[1], vision, *tokenizer, 1 << 20, {}).value();

  mekong::v1::Chat chat;
  mekong::v1::Attachment& attachment = *chat.add_messages()->add_attachments();
  QCHECK(attachment.ParseFromIstream(&std::cin));
  const int32_t placeholder = attachment.has_image() ? vision.image_token() : vision.video_token();
  const auto prompt = reader->Expand(chat, {.tokens = {placeholder}}, [] { return absl::OkStatus(); });
  QCHECK_OK(prompt);
  for (const auto& [layout, pixels] : prompt->media) {
    std::cout << layout.rows() << " " << layout.columns() << " " << pixels.size() << " "
              << absl::StrJoin(layout.mean(), " ") << " " << absl::StrJoin(layout.deviation(), " ") << "\n"
              << pixels;
  }
}
