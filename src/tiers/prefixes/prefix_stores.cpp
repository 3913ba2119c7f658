#include "tiers/prefixes/prefix_stores.h"

#include <algorithm>
#include <new>
#include <optional>
#include <utility>

#include "base/best_effort.h"
#include "base/interrupt.h"
#include "tiers/prefixes/lookup.h"

namespace pagedkv {
namespace {

using Mode = WriteQueue::Mode;

// A shorter step is probably decoding or checking drafts. Its last, partial block is not written,
// since the next step would write it again.
constexpr int64_t kMinPromptTokens = 16;

}  // namespace

std::unique_ptr<StoreTier> make_store_tier(const TransferContext& context,
                                           const std::vector<std::shared_ptr<Store>>& stores) {
  return std::make_unique<PrefixStores>(context, stores);
}

void PrefixStores::set_owner(const std::weak_ptr<void>& owner) {
  queue_.set_owner(owner);
  prefetcher_.set_owner(owner);
}

void PrefixStores::extend_hit(Lock& lock, std::optional<SequencePages>& hit,
                              const std::string& scope, std::span<const Token> prompt,
                              int64_t longest) {
  if (hit->length >= longest) return;
  lock.unlock();
  try {
    ReleaseUnderLock<PendingLoad> load(context_.mutex);
    const auto call_store = [](const std::function<void()>& call) {
      check_interrupt();
      call();
      check_interrupt();
    };
    const auto has_room = [this](std::span<const int64_t> counts) { return fits(counts); };
    look_up(context_, stores_, {scope, prompt, longest, has_room, call_store}, hit, load);
  } catch (const IoError& error) {
    stores_.count_error(error.what());  // No room on the disk for spilled pages.
  }
  lock.lock();
}

void PrefixStores::opened(SequencePages& sequence) {
  unwritten_[&sequence].opened = true;
  queue_.add(sequence, 0, !context_.model().states.empty(), Mode::kRepair);
}

void PrefixStores::committed(std::span<const PendingAppend> batch,
                             std::span<const Accepted> accepted, bool per_token) try {
  for (size_t i = 0; i < batch.size(); ++i) {
    SequencePages& sequence = *batch[i].sequence;
    const int64_t before = sequence.length - accepted[i].count;
    const int64_t count = sequence.cursor.length() - before;
    if (count <= 0) continue;
    // States cannot be written later, because the next step replaces them.
    const bool has_states = !context_.model().states.empty() && !per_token;
    const bool tail = count >= kMinPromptTokens || (count > 1 && has_states);
    // A single token is often the last of a prompt that the stores have just given.
    queue_.add(sequence, before, tail, count > 1 ? Mode::kReplace : Mode::kIfAbsent);
    int64_t& tokens = unwritten_[&sequence].tokens;
    tokens = tail ? 0 : tokens + count;
  }
} catch (const std::bad_alloc&) {
  stores_.count_error(kNoHeapForWrite);  // The step has committed, so only its writes may be lost.
}

void PrefixStores::closing(SequencePages& sequence) {
  const auto entry = unwritten_.extract(&sequence);
  // A fork that added only one token is not written: beam search closes those at every step.
  if (entry && entry.mapped().tokens > (entry.mapped().opened ? 0 : 1)) queue_tail(sequence);
}

void PrefixStores::queue_tail(SequencePages& sequence) {
  // Destructors call this, so it must not throw.
  if (!best_effort(
          [&] { queue_.add(sequence, sequence.cursor.length(), true, Mode::kIfAbsent); })) {
    stores_.count_error(kNoHeapForWrite);
  }
}

void PrefixStores::queue_tails() {
  for (auto& [sequence, unwritten] : unwritten_) {
    if (std::exchange(unwritten.tokens, 0) > 0) queue_tail(*sequence);
  }
}

bool PrefixStores::fits(std::span<const int64_t> counts) const {
  const Pool& pool = context_.manager.pool();
  return pool.fits(counts) ||
         (!prefetcher_.idle() && pool.fits_after_release(counts, prefetcher_.own_pages()));
}

bool PrefixStores::make_room(Lock& lock, std::span<const int64_t> counts, int64_t sequences,
                             bool only_asking) {
  const Pool& pool = context_.manager.pool();
  double bytes = 0;
  for (size_t kind = 0; kind < counts.size(); ++kind) {
    // In a full cache, each sequence may also take its last page from the index.
    bytes += static_cast<double>(counts[kind] + sequences) *
             static_cast<double>(pool.memory().page_bytes(kind));
  }
  queue_.make_room(lock, bytes, pool.fits(counts));
  if (only_asking || prefetcher_.idle() || pool.fits_in_memory(counts)) return false;
  // Even a page that sequences share can stand in the way of compaction.
  if (pool.fits(counts) ? prefetcher_.own_pages().empty() : !prefetcher_.holds_pages())
    return false;
  prefetcher_.take_pages_back(lock);
  return true;
}

bool PrefixStores::is_flushed() const {
  const auto has_tail = [](const auto& entry) { return entry.second.tokens > 0; };
  return prefetcher_.idle() && queue_.is_flushed() && std::ranges::none_of(unwritten_, has_tail);
}

void PrefixStores::flush(Lock& lock) {
  queue_tails();
  queue_.flush(lock);
}

bool PrefixStores::drain(Lock& lock, Deadline deadline) {
  queue_.give_up_on_failure();
  queue_tails();
  const bool fetched = prefetcher_.cancel(lock, deadline);
  return queue_.flush(lock, deadline) && fetched;
}

void PrefixStores::stop(Lock& lock) {
  queue_.give_up_on_failure();
  prefetcher_.stop(lock);
  queue_tails();
  queue_.stop(lock);
}

}  // namespace pagedkv
