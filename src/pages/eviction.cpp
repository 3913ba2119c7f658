#include "pages/eviction.h"

#include <algorithm>

#include "base/check.h"
#include "pages/prefix_node.h"

namespace pagedkv {
namespace {

constexpr int64_t kRememberedPerPage = 4;
constexpr uint32_t kUsesMask = 7;

}  // namespace

void Usage::append(std::span<const Token> tokens) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  for (const Token token : tokens) {
    key = (key + static_cast<uint64_t>(token) + 1) * kGoldenRatio;
    key ^= key >> 32;
  }
}

void EvictionPolicy::add(Page* page) noexcept {
  page->queue_ = node_of(*page).usage.uses - 1;
  page->cached_at_ = clock_++;
  queues_[page->queue_].push_back(page);
}

Page* EvictionPolicy::victim() const noexcept {
  Page* victim = nullptr;
  int64_t greatest = 0;
  for (size_t queue = 0; queue < queues_.size(); ++queue) {
    Page* oldest = queues_[queue].front();
    if (oldest == nullptr) continue;
    const int64_t age = (clock_ - static_cast<int64_t>(oldest->cached_at_))
                        << (queues_.size() - 1 - queue);
    if (age > greatest) {
      victim = oldest;
      greatest = age;
    }
  }
  return victim;
}

void EvictionPolicy::remember(const Page& page) {
  if (evicted_.empty()) {
    evicted_.resize(ceil_div(kRememberedPerPage * capacity_, std::ssize(Bucket().marks)));
  }
  const Usage& usage = node_of(page).usage;
  recall(usage.key);  // Removes the mark that another group's page left for the same tokens.
  auto& marks = bucket(usage.key).marks;
  std::shift_right(marks.begin(), marks.end(), 1);
  marks.front() = (static_cast<uint32_t>(usage.key) & ~kUsesMask) | usage.uses;
}

uint8_t EvictionPolicy::recall(uint64_t key) noexcept {
  if (evicted_.empty()) return 0;
  auto& marks = bucket(key).marks;
  const std::span rest(
      std::ranges::find_if(
          marks, [&](uint32_t mark) { return (mark ^ static_cast<uint32_t>(key)) <= kUsesMask; }),
      marks.end());
  if (rest.empty()) return 0;
  const auto uses = static_cast<uint8_t>(rest.front() & kUsesMask);
  std::shift_left(rest.begin(), rest.end(), 1);
  marks.back() = 0;
  return uses;
}

}  // namespace pagedkv
