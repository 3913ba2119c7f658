#pragma once

#include <string>
#include <vector>

#include "pagedkv/layer.h"

namespace pagedkv::cli {

/// The layers that store tokens, from a Transformers config.json or the folder that holds one.
/// Windows and chunks are left out, since reuse keeps the pages that have left one. An empty
/// `format` means the model's own dtype. Errors: InvalidArgument; IoError.
std::vector<Layer> read_model_config(const std::string& path, const std::string& format);

}  // namespace pagedkv::cli
