// The tensor types of GGUF files. Each stores a row as blocks of a fixed number of columns and bytes.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "checkpoint/stored_tensor.h"

namespace mekong::checkpoint {

struct GgmlType {
  std::string name;  // such as Q4_K, or the number if it is unknown
  // Null, with no sizes, if Mekong cannot read the type.
  std::shared_ptr<const Encoding> encoding;
  int block_columns = 0;
  int block_bytes = 0;
};

GgmlType FindGgmlType(uint32_t id);

// The names of those that Mekong reads, for messages.
std::string ReadableGgmlTypes();

}  // namespace mekong::checkpoint
