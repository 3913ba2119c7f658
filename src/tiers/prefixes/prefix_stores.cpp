#include "tiers/prefixes/prefix_stores.h"

#include <new>
#include <optional>
#include <utility>

#include "base/best_effort.h"
#include "base/check.h"
#include "tiers/prefixes/lookup.h"

namespace pagedkv {
namespace {

using Mode = WriteQueue::Mode;

// A shorter step is probably decoding or checking drafts. Its last, partial block is not written,
// since the next step would write it again.
constexpr int64_t kMinPromptTokens = 16;

}  // namespace

void PrefixStores::extend_hit(Lock& lock, std::optional<SequencePages>& hit,
                              const std::string& scope, std::span<const Token> prompt,
                              int64_t longest) {
  if (hit->length >= longest) return;
  lock.unlock();
  try {
    look_up(context_, stores_, scope, prompt, longest, hit);
  } catch (const IoError&) {
    stores_.count_errors(1);  // No room on the disk for spilled pages.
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
  stores_.count_errors(1);  // The step has committed, so only its writes may be lost.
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
    stores_.count_errors(1);
  }
}

void PrefixStores::queue_tails() {
  for (auto& [sequence, unwritten] : unwritten_) {
    if (std::exchange(unwritten.tokens, 0) > 0) queue_tail(*sequence);
  }
}

void PrefixStores::make_room(Lock& lock, std::span<const PendingAppend> batch, bool per_token) {
  const Model& model = context_.model();
  double bytes = 0;
  for (const PendingAppend& append : batch) {
    const auto pages = static_cast<double>(ceil_div(append.count, model.page_size) + 1);
    for (const GroupSpec& group : model.groups) bytes += pages * group.page_bytes;
    bytes += static_cast<double>(per_token ? append.count : 1) * model.snapshot_bytes;
  }
  const PageNeeds needs = page_needs(context_.manager, batch, per_token);
  queue_.make_room(lock, bytes, context_.manager.pool().fits(needs.counts));
}

void PrefixStores::make_room(Lock& lock, PendingLoad& load) {
  queue_.make_room(lock, static_cast<double>(load.missing_bytes()), load.fits());
}

void PrefixStores::flush(Lock& lock) {
  queue_tails();
  queue_.flush(lock);
}

void PrefixStores::stop(Lock& lock) {
  queue_tails();
  queue_.stop(lock);
}

}  // namespace pagedkv
