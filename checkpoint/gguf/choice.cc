#include "checkpoint/gguf/choice.h"

#include <algorithm>
#include <map>

#include "absl/log/log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "checkpoint/gguf/file.h"
#include "checkpoint/safetensors/safetensors.h"
#include "process/quoted.h"

namespace mekong::checkpoint {
namespace {

using process::Quoted;

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

constexpr std::string_view kTowerTypes[] = {"BF16", "F16", "FP16", "F32", "Q8_0"};  // the best first
constexpr std::string_view kDrafters[] = {"MTP", "DFLASH", "DSPARK", "EAGLE3"};

Words WordsOf(std::string_view text) {
  return absl::StrSplit(absl::AsciiStrToUpper(text), absl::ByAnyChar("-._ "), absl::SkipEmpty());
}

bool StartsType(std::string_view word) {
  return std::ranges::any_of(
      std::array{"Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"}, [&](std::string_view letters) {
        const std::string_view digits = word.substr(std::min(letters.size(), word.size()));
        return word.starts_with(letters) && !digits.empty() && digits.size() <= 2 &&
               std::ranges::all_of(digits, absl::ascii_isdigit);
      });
}

// "Qwen3.5-9B-UD-Q4_K_XL-00001-of-00002.gguf" is of the family "QWEN3 5 9B " and the type "UD_Q4_K_XL".
struct Name {
  enum Kind { kModel, kTower, kOther };

  explicit Name(const std::string& file) : file(file), parts(PartName::Parse(file)) {
    if (parts) this->file = parts->Of(0);
    Words words = WordsOf(parts ? fs::path(parts->stem).filename().native() : fs::path(file).stem().native());
    if (std::erase(words, "MMPROJ") > 0) kind = kTower;
    TakeType(words);
    // Importance matrices, and drafters, are GGUF files too.
    const bool auxiliary = (type.empty() && std::ranges::count(words, "IMATRIX") > 0) ||
                           (!words.empty() && std::ranges::count(kDrafters, words[0]) > 0);
    if (auxiliary || !file.ends_with(".gguf") || fs::path(file).filename().native().starts_with('.')) {
      kind = kOther;
    }
    for (const std::string& word : words) {
      if (word != "MODEL") absl::StrAppend(&family, word, " ");
    }
  }

  void TakeType(Words& words) {
    const auto last = std::find_if(words.rbegin(), words.rend(), StartsType);
    if (last == words.rend()) return;
    auto begin = last.base() - 1;
    const auto end = std::find_if(begin + 1, words.end(), [](const auto& word) { return word.size() > 3; });
    if (begin != words.begin() && begin[-1] == "UD") --begin;
    type = absl::StrJoin(begin, end, "_");
    words.erase(begin, end);
  }

  std::string file;  // its first part
  std::optional<PartName> parts;
  Kind kind = kModel;
  std::string family;
  std::string type;
};

std::vector<Name> NamesOf(const FileNames& files, Name::Kind kind) {
  std::vector<Name> names;
  for (const std::string& file : files) {
    Name name(file);
    if (name.kind == kind && (names.empty() || names.back().file != name.file))
      names.push_back(std::move(name));
  }
  return names;
}

// Such as Q6_K or Qwen3.5-9B-Q6_K.
bool IsTypeFolder(const fs::path& folder) { return !Name(folder.filename().native() + ".gguf").type.empty(); }

// Each by its type, if that is enough to choose it.
std::string Show(const std::vector<Name>& names, bool by_type) {
  constexpr size_t kMostShown = 64;
  std::vector<std::string> shown;
  for (const Name& name : absl::MakeSpan(names).subspan(0, kMostShown)) {
    const bool enough =
        by_type && !name.type.empty() && std::ranges::count(names, name.type, &Name::type) == 1;
    shown.push_back(Quoted(enough ? name.type : name.file));
  }
  return absl::StrCat(absl::StrJoin(shown, ", "), names.size() > kMostShown ? " and more" : "");
}

std::vector<Name> Matching(const std::vector<Name>& names, std::string_view tag) {
  const std::string type = absl::StrJoin(WordsOf(tag), "_");
  const auto those = [&](const auto& fits) {
    std::vector<Name> found;
    std::ranges::copy_if(names, std::back_inserter(found), fits);
    return found;
  };
  const std::vector<Name> exact = those([&](const Name& name) {
    return tag.empty() || name.type == type || name.file == tag || fs::path(name.file).filename() == tag;
  });
  return exact.empty() ? those([&](const Name& name) { return name.type == "UD_" + type; }) : exact;
}

// A tower may be named for the model, or for the one that it was tuned from. One that names no model belongs
// to this one only if there is no other.
std::vector<Name> TowersOf(const Name& model, const FileNames& files) {
  const bool alone = std::ranges::all_of(NamesOf(files, Name::kModel),
                                         [&](const Name& other) { return other.family == model.family; });
  std::map<std::string, std::vector<Name>> by_family;
  for (const Name& tower : NamesOf(files, Name::kTower)) {
    if (model.family.starts_with(tower.family) && (alone || !tower.family.empty())) {
      by_family[tower.family].push_back(tower);
    }
  }
  return by_family.empty() ? std::vector<Name>() : by_family.rbegin()->second;
}

}  // namespace

FileNames ListFiles(const fs::path& folder, bool deep) {
  FileNames files;
  std::error_code error;
  fs::recursive_directory_iterator entry(
      folder, fs::directory_options::follow_directory_symlink | fs::directory_options::skip_permission_denied,
      error);
  for (; entry != end(entry); entry.increment(error)) {
    if (!deep && (entry.depth() > 0 || !IsTypeFolder(entry->path()))) entry.disable_recursion_pending();
    files.insert(entry->path().lexically_relative(folder));
  }
  return files;
}

fs::path ListedFolder(const fs::path& file) {
  const fs::path own = file.parent_path();
  return IsTypeFolder(own) && NamesOf(ListFiles(own), Name::kTower).empty() ? own.parent_path() : own;
}

bool WantsGguf(const FileNames& files, std::string_view tag) {
  if (!tag.empty()) return true;
  return !files.contains(kWeightsFile) && !files.contains(kIndexFile) &&
         !NamesOf(files, Name::kModel).empty();
}

absl::StatusOr<std::vector<std::string>> ChooseModel(const FileNames& files, std::string_view tag) {
  const std::vector<Name> all = NamesOf(files, Name::kModel), found = Matching(all, tag);
  if (all.empty()) return absl::NotFoundError("it has no GGUF models");
  if (found.empty()) {
    return absl::NotFoundError(
        absl::StrCat("it has no GGUF model ", Quoted(tag), ", only ", Show(all, true)));
  }
  if (found.size() > 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("it has several GGUF models; add a colon and one of ", Show(found, true)));
  }
  const Name& model = found.front();
  if (!model.parts) return std::vector{model.file};
  std::vector<std::string> parts(model.parts->count);
  for (int part = 0; part < model.parts->count; ++part) parts[part] = model.parts->Of(part);
  return parts;
}

absl::StatusOr<std::string> ChooseTower(const FileNames& files, const std::string& model,
                                        const LocateOptions& options) {
  if (!options.vision) return "";
  const std::vector<Name> all = NamesOf(files, Name::kTower);
  if (!options.mmproj.empty()) {
    if (std::error_code ignored; fs::is_regular_file(options.mmproj, ignored)) {
      return fs::absolute(options.mmproj).string();
    }
    if (files.contains(options.mmproj)) return options.mmproj;
    if (const std::vector<Name> found = Matching(all, options.mmproj); found.size() == 1)
      return found[0].file;
    return absl::NotFoundError(absl::StrCat("there is no vision tower ", Quoted(options.mmproj),
                                            all.empty() ? "" : "; the model has beside it ",
                                            Show(all, false)));
  }

  const std::vector<Name> own = TowersOf(Name(model), files);
  if (!own.empty()) {
    const auto rank = [](const Name& tower) { return std::ranges::find(kTowerTypes, tower.type); };
    return std::ranges::min(own, {}, rank).file;
  }
  if (!all.empty()) {
    LOG(WARNING) << "reading only text: if the vision tower of " << Quoted(model) << " is among "
                 << Show(all, false) << ", name it with --mmproj";
  }
  return "";
}

}  // namespace mekong::checkpoint
