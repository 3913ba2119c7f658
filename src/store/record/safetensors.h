// The JSON header of a safetensors file.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "pagedkv/tensor.h"

namespace pagedkv {

using Metadata = std::map<std::string, std::string>;

struct TensorEntry {
  std::string name;
  DType dtype = DType::kUInt8;
  std::vector<int64_t> shape;
  int64_t begin = 0;  // Bytes from the end of the header.
  int64_t end = 0;
};

struct Header {
  Metadata metadata;
  std::vector<TensorEntry> tensors;
  bool types_known = true;  // False if a tensor that was parsed has a type that is no `DType`.
};

const char* safetensors_name(DType dtype);

/// Padded with spaces to a multiple of 8 bytes. Names and metadata must be ASCII.
std::string encode_header(const Header& header);

/// Checks only the structure of the JSON. The caller must check that sizes and offsets agree.
/// Errors: BadRecord.
Header parse_header(std::string_view text);

}  // namespace pagedkv
