#include "player.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace pagedkv::cli {
namespace {

constexpr int64_t kMaxPages = std::numeric_limits<int32_t>::max();

constexpr int64_t kIdBytes = 8;  // One key and one value of the layer in `make_cache`.

Cache make_cache(std::optional<int64_t> blocks, int64_t pages_per_block, int64_t ids_per_page) {
  const int64_t pages =
      std::min(std::min(blocks.value_or(kMaxPages), kMaxPages) * pages_per_block, kMaxPages);
  return Cache(
      {.layers = {{.query_heads = 1, .kv_heads = 1, .head_dim = 2, .format = Format::kFloat16}},
       .memory = pages * ids_per_page * kIdBytes,
       .page_size = ids_per_page,
       .device = "external"});
}

}  // namespace

Player::Player(std::optional<int64_t> capacity_blocks, int64_t block_size, int64_t page_size,
               bool by_block)
    : block_size_(block_size),
      page_size_(page_size),
      tokens_per_id_(by_block ? page_size : 1),
      cache_(make_cache(capacity_blocks, block_size / page_size, page_size / tokens_per_id_)) {}

std::span<const Token> Player::prompt_of(const Request& request) {
  if (!request.by_block) return request.ids;
  // The prompt gets one id more than the request has, since a hit never includes the last id.
  prompt_.assign(std::min(ceil_div(request.tokens, page_size_), cache_.page_count()) + 1, 0);
  for (int64_t page = 0; page + 1 < std::ssize(prompt_); ++page) {
    prompt_[page] = request.ids[page * page_size_ / block_size_];
  }
  return prompt_;
}

void Player::play(const Request& request) {
  const std::span<const Token> prompt = prompt_of(request);
  Sequence sequence = cache_.sequence(prompt);
  const int64_t hit = sequence.length();
  counts_.hit_blocks += ceil_div(hit * tokens_per_id_, block_size_);
  counts_.total_blocks += ceil_div(request.tokens, block_size_);

  // A request that is larger than the cache keeps only its first tokens.
  const int64_t tokens = std::min(request.tokens, cache_.page_count() * page_size_);
  const int64_t count = ceil_div(tokens, tokens_per_id_) - hit;
  if (count == 0) return;
  const Append append{.sequence = &sequence, .tokens = prompt.subspan(hit, count)};
  Step step = cache_.step({&append, 1});
  const std::vector<int32_t> pages = step.page_table().indices;
  step.commit();
  filled_.resize(std::max<size_t>(filled_.size(), std::ranges::max(pages) + size_t{1}));
  for (int64_t i = hit * tokens_per_id_ / page_size_; i < std::ssize(pages); ++i) {
    filled_[pages[i]] = static_cast<int32_t>(std::min(page_size_, tokens - i * page_size_));
  }
}

ReplayCounts Player::finish() {
  const Stats stats = cache_.stats();
  const int64_t held_pages = stats.cached_bytes / (stats.page_size * kIdBytes);
  // Freed pages must not count as filled. They are handed out before new ones, so a step that takes
  // that many pages reveals their ids.
  if (const int64_t freed = std::ssize(filled_) - held_pages; freed > 0) {
    Sequence probe = cache_.sequence();
    const Append append{.sequence = &probe, .count = freed * stats.page_size};
    for (const int32_t page : cache_.step({&append, 1}).page_table().indices) filled_.at(page) = 0;
  }
  counts_.evicted_pages = stats.evicted_pages;
  counts_.held_slots = held_pages * page_size_;
  counts_.unused_slots =
      counts_.held_slots - std::accumulate(filled_.begin(), filled_.end(), int64_t{0});
  return counts_;
}

}  // namespace pagedkv::cli
