#include "coordinator/text/tokenizer.h"

#include <algorithm>
#include <array>

#include "absl/status/status_macros.h"
#include "coordinator/text/byte_pairs.h"
#include "coordinator/text/nfc.h"
#include "coordinator/text/splitter.h"
#include "coordinator/text/utf8.h"

namespace mekong::coordinator {

using checkpoint::AddedToken;
using checkpoint::TokenizerFiles;
using Ids = std::vector<int32_t>;

// Finds the added tokens that are looked for before normalisation, or those after.
class AddedTokenFinder {
 public:
  AddedTokenFinder(const TokenizerFiles& files, bool normalized) {
    for (const AddedToken& token : files.added) {
      if (token.normalized != normalized) continue;
      const std::string_view text = files.tokens[token.id];
      const Source needs = token.special            ? Source::kTemplate
                           : files.IsControl(token) ? Source::kApplication
                                                    : Source::kUser;
      by_first_byte_[static_cast<uint8_t>(text[0])].push_back({text, token.id, needs});
    }
    for (std::vector<Entry>& entries : by_first_byte_) {
      std::ranges::stable_sort(entries, std::greater(), [](const Entry& entry) { return entry.text.size(); });
    }
  }

  // Appends the leftmost, longest matches to `ids`, and has the text between them encoded.
  absl::Status Encode(const SourcedText& text, Ids& ids,
                      absl::FunctionRef<absl::Status(const SourcedText&)> encode_gap) const {
    size_t done = 0;
    for (size_t at = 0; at < text.size(); ++at) {
      const Entry* match = MatchAt(text, at);
      if (!match) continue;
      ABSL_RETURN_IF_ERROR(encode_gap(text.Slice(done, at - done)));
      ids.push_back(match->id);
      done = at + match->text.size();
      at = done - 1;
    }
    return done == 0 ? encode_gap(text) : encode_gap(text.Slice(done));
  }

 private:
  struct Entry {
    std::string_view text;
    int32_t id;
    Source needs;  // of each of its bytes
  };

  const Entry* MatchAt(const SourcedText& text, size_t at) const {
    for (const Entry& entry : by_first_byte_[static_cast<uint8_t>(text.bytes()[at])]) {
      size_t length = 0;
      while (length < entry.text.size() && at + length < text.size() &&
             text.source(at + length) >= entry.needs && text.bytes()[at + length] == entry.text[length]) {
        ++length;
      }
      if (length == entry.text.size()) return &entry;
    }
    return nullptr;
  }

  std::array<std::vector<Entry>, 256> by_first_byte_;  // longest first
};

class Tokenizer::Encoder {
 public:
  Encoder(const TokenizerFiles& files, std::vector<Splitter> splitters)
      : raw_tokens_(files, false),
        nfc_(files.nfc),
        normal_tokens_(files, true),
        splitters_(std::move(splitters)),
        pairs_(files) {}

  absl::Status Encode(const SourcedText& text, Ids& ids) const {
    return raw_tokens_.Encode(text, ids, [&](const SourcedText& raw) {
      return normal_tokens_.Encode(nfc_ ? ToNfc(raw) : raw, ids, [&](const SourcedText& normal) {
        return EncodePiece(normal.bytes(), 0, ids);
      });
    });
  }

 private:
  absl::Status EncodePiece(std::string_view piece, size_t splitter, Ids& ids) const {
    if (splitter < splitters_.size()) {
      return splitters_[splitter].Split(
          piece, [&](std::string_view part) { return EncodePiece(part, splitter + 1, ids); });
    }
    pairs_.Encode(piece, ids);
    return absl::OkStatus();
  }

  // The stages, in order.
  AddedTokenFinder raw_tokens_;
  bool nfc_;
  AddedTokenFinder normal_tokens_;
  std::vector<Splitter> splitters_;
  BytePairs pairs_;
};

Tokenizer::Tokenizer(TokenizerFiles files) : files_(std::move(files)), special_(files_.tokens.size()) {
  for (const AddedToken& token : files_.added) special_[token.id] = token.special;
}

Tokenizer::~Tokenizer() = default;

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Load(const std::filesystem::path& checkpoint) {
  ABSL_ASSIGN_OR_RETURN(TokenizerFiles files, checkpoint::ReadTokenizerFiles(checkpoint));
  return Create(std::move(files));
}

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Create(TokenizerFiles files) {
  std::vector<Splitter> splitters;
  for (const std::string& pattern : files.splits) {
    ABSL_ASSIGN_OR_RETURN(splitters.emplace_back(), Splitter::Compile(pattern));
  }
  std::unique_ptr<Tokenizer> tokenizer(new Tokenizer(std::move(files)));
  tokenizer->encoder_ = std::make_unique<Encoder>(tokenizer->files_, std::move(splitters));
  return tokenizer;
}

absl::StatusOr<Ids> Tokenizer::Encode(std::string_view text) const {
  return Encode(SourcedText(std::string(text), Source::kTemplate));
}

absl::StatusOr<Ids> Tokenizer::Encode(const SourcedText& text) const {
  if (!IsValidUtf8(text.bytes())) return absl::InvalidArgumentError("the text is not valid UTF-8");
  Ids ids;
  ABSL_RETURN_IF_ERROR(encoder_->Encode(text, ids));
  return ids;
}

std::string Tokenizer::Decode(std::span<const int32_t> ids, bool skip_special) const {
  std::string bytes;
  for (const int32_t id : ids) {
    if (!skip_special || !IsSpecial(id)) bytes += Bytes(id);
  }
  return ToValidUtf8(bytes);
}

}  // namespace mekong::coordinator
