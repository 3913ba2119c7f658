// Tells ggml's log which layers pagedkv serves, and which work it leaves to ggml.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "flash_attention.h"

namespace pagedkv::llama {

/// Each line is logged once for a back end, which is once for a llama.cpp context.
class StatusLog {
 public:
  /// The scheduler has given the node to this back end.
  void assigned(const FlashAttention& node);
  void computed();
  void left_to_ggml(const std::string& reason);

 private:
  std::set<int64_t> layers_;
  bool announced_ = false;
  std::set<std::string> reasons_;
};

}  // namespace pagedkv::llama
