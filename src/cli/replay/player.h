#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "pagedkv/cache.h"
#include "trace.h"

namespace pagedkv::cli {

struct ReplayCounts {
  int64_t hit_blocks = 0;
  int64_t total_blocks = 0;
  int64_t evicted_pages = 0;
  int64_t held_slots = 0;  // This and `unused_slots` are counted at the end of the trace.
  int64_t unused_slots = 0;
};

/// Serves requests one at a time from a real cache on device "external", which holds no tensors.
class Player {
 public:
  /// `page_size` divides `block_size`. Every request must be `by_block`, or none.
  Player(std::optional<int64_t> capacity_blocks, int64_t block_size, int64_t page_size,
         bool by_block);

  void play(const Request& request);
  [[nodiscard]] ReplayCounts finish();

 private:
  std::span<const Token> prompt_of(const Request& request);

  int64_t block_size_;
  int64_t page_size_;
  // A trace of block ids does not name single tokens, so the cache then gets one id for each page.
  int64_t tokens_per_id_;
  Cache cache_;
  std::vector<Token> prompt_;
  std::vector<int32_t> filled_;  // The tokens in each page, by its id.
  ReplayCounts counts_;
};

}  // namespace pagedkv::cli
