// What the fronts need to know of the model that they serve.
#pragma once

#include <string>

#include "checkpoint/generation_defaults.h"

namespace mekong::coordinator {

class ChatTemplate;
class Engine;
class MediaReader;
class Tokenizer;

// What it points to outlives the Front.
struct ServedModel {
  std::string name;
  const Tokenizer* tokenizer = nullptr;
  const ChatTemplate* chat_template = nullptr;
  MediaReader* media = nullptr;  // null if only text is served
  Engine* engine = nullptr;
  checkpoint::GenerationDefaults defaults;
  int vocab_size = 0;
  int max_model_len = 0;
  int tensor_parallel_size = 1;
  std::string device;  // "cpu" or "cuda"
};

}  // namespace mekong::coordinator
