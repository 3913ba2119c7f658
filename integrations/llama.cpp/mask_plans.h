// Makes a plan once for each mask of a micro-batch, and keeps it for the other layers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "flash_attention.h"
#include "pagedkv/executor.h"
#include "pagedkv/paged_attention.h"

namespace pagedkv::llama {

/// ggml does not tell a back end when a micro-batch starts, and it refills the same tensors for
/// each one. So a plan is used again only if the mask still has the bytes that it was made from.
class MaskPlans {
 public:
  /// Null if ranges cannot say what the node's mask does. It lasts until the next call.
  const ops::AttentionPlan* find(const FlashAttention& node, Executor& executor);

 private:
  struct Entry {
    const void* address = nullptr;  // Of the mask. It only chooses which entry to compare.
    std::array<int64_t, 7> shape{};
    std::vector<std::byte> mask;
    std::vector<std::byte> kv_rows;
    std::optional<ops::AttentionPlan> plan;
  };

  std::deque<Entry> entries_;
};

}  // namespace pagedkv::llama
