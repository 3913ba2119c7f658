#include "tiers/prefixes/write_queue.h"

#include <algorithm>
#include <exception>
#include <system_error>

#include "base/best_effort.h"
#include "base/check.h"

namespace pagedkv {
namespace {

using Kind = Part::Kind;
using Status = Store::Status;

constexpr size_t kMaxRequests = 1024;
constexpr int64_t kMaxCopiedBytes = int64_t{256} << 20;
constexpr int64_t kWriteBatchBytes = int64_t{4} << 20;

/// Runs `action` outside the lock. If it throws, that is counted, and false is returned.
template <class Action>
bool unlocked(WriteQueue::Lock& lock, StoreSet& stores, const Action& action) {
  bool done = true;
  lock.unlock();
  try {
    action();
  } catch (const std::exception& error) {
    stores.count_error(error.what());
    done = false;
  } catch (...) {
    lock.lock();  // The caller's references are released as the stack unwinds.
    throw;
  }
  lock.lock();
  return done;
}

/// The pages or the snapshot of a part of the cursor's prefix. Empty if any of them is gone.
GroupTable pages_of_part(const PrefixIndex& index, const Cursor& cursor, const Part& part) {
  if (part.kind == Kind::kBlock) return index.find_pages(cursor, part.group, part.rows());
  GroupTable table;
  if (PageRef states = PrefixIndex::find_snapshot(cursor)) {
    table.entries.push_back({0, std::move(states)});
  }
  return table;
}

void pack(const TransferContext& context, const Part& part, const std::string& key,
          const GroupTable& pages, std::span<const Range> ranges, Buffer& buffer) {
  const auto listed = ranges_before(ranges, part.kind == Kind::kRanges ? part.stop : 0);
  RecordWriter record(part_header(context, part, key, listed), buffer);
  write_bidirectional(record, listed);
  if (part.kind == Kind::kStates) write_snapshot(context, record, 0, *pages.entries[0].page);
  if (part.kind == Kind::kBlock) {
    const Range rows = part.rows();
    std::vector<RowSpan> row_spans;
    append_row_spans(row_spans, pages, context.model().page_size, rows, 0);
    for (const size_t layer : layers_of(context.model(), part.group)) {
      write_rows(context, record, layer, row_spans, {0, rows.stop - rows.start});
    }
  }
  record.finish();
}

/// Adds what lets a look-up find the records of `ranges`, or stop exactly where one starts.
void add_parts_of_ranges(const Model& model, std::span<const Range> ranges, int64_t start,
                         std::vector<Part>& parts) {
  if (ranges.empty()) return;
  int64_t marked = 0;
  parts.push_back({Kind::kRangesMarker, marked});
  for (const Range range : ranges) {
    // With states, a hit can end there only if a step did, and that step has written its tail.
    if (model.states.empty() && range.start > start && range.start % kBlockTokens != 0) {
      for (size_t group = 0; group < model.groups.size(); ++group) {
        parts.push_back({Kind::kBlock, range.start, group});
      }
    }
    parts.push_back({Kind::kRanges, range.stop});
    if (block_start(range.stop - 1) == marked) continue;
    marked = block_start(range.stop - 1);
    parts.push_back({Kind::kRangesMarker, marked});
  }
}

}  // namespace

std::vector<Part> WriteQueue::parts_of(const WriteRequest& request) const {
  const Model& model = context_.model();
  const int64_t length = request.cursor.length();
  const int64_t end = request.tail ? length : block_start(length);
  const int64_t first = block_start(request.start);
  std::vector<Part> parts;
  for (int64_t start = first; start < end; start += kBlockTokens) {
    for (size_t group = 0; group < model.groups.size(); ++group) {
      parts.push_back({Kind::kBlock, std::min(start + kBlockTokens, end), group});
    }
  }
  add_parts_of_ranges(model, ranges_before(ranges_after(request.ranges, first), end), first, parts);
  if (request.states) {
    parts.push_back({Kind::kStates, length});
    parts.push_back({Kind::kMarker, block_start(length - 1)});
  }
  return parts;
}

void WriteQueue::add(SequencePages& sequence, int64_t start, bool tail, Mode mode) {
  if (stopped_ || (!tail && block_start(sequence.cursor.length()) <= start)) return;
  const bool states =
      tail && !sequence.snapshots.empty() && sequence.cursor.length() == sequence.length;
  const auto ranges = ranges_before(sequence.bidirectional, sequence.cursor.length());
  WriteRequest request{++tickets_, mode,   sequence.cursor.prefix(sequence.length), start,
                       tail,       states, {ranges.begin(), ranges.end()}};
  const std::vector<Part> parts = parts_of(request);
  if (parts.empty()) return;
  try {
    if (!thread_.joinable()) thread_ = std::thread([this, owner = owner_.lock()] { work(); });
  } catch (const std::system_error&) {
    return stores_.count_error("a write was dropped: no thread could be started");
  }
  // Repairs leave half of the queue to new tokens.
  if (mode == Mode::kRepair && requests_.size() >= kMaxRequests / 2) return;
  if (requests_.size() >= kMaxRequests) {
    return stores_.count_error(
        "a write was dropped: the queue is full, since the stores are slower than the steps");
  }
  if (mode != Mode::kRepair) {
    context_.manager.index().offer_pages(sequence, block_start(start));
    for (const Part& part : parts) request.bytes += part_bytes(context_.model(), part);
  }
  if (states) context_.manager.index().offer_snapshot(sequence);
  requests_.push_back(std::move(request));
  waiting_bytes_ += requests_.back().bytes;
  changed_.notify_all();
}

void WriteQueue::wait_for_copying(Lock& lock) {
  if (!copying_) return;
  ++waiters_;
  changed_.wait(lock, [&] { return !copying_; });
  --waiters_;
  changed_.notify_all();
}

void WriteQueue::make_room(Lock& lock, double bytes, bool fit) {
  const auto waiting = static_cast<double>(waiting_bytes_);
  if (idle() || (fit && !context_.manager.pool().may_evict_recent(bytes, waiting))) return;
  wait_for_copying(lock);
  copy_out(lock, kMaxCopiedBytes, false);
}

bool WriteQueue::written_up_to(uint64_t ticket) const {
  const auto earlier = [&](const auto& item) { return item.ticket <= ticket; };
  return sending_.value_or(ticket + 1) > ticket && std::ranges::none_of(requests_, earlier) &&
         std::ranges::none_of(records_, earlier);
}

bool WriteQueue::flush(Lock& lock, Deadline deadline) {
  const auto done = [&, last = tickets_] { return written_up_to(last); };
  require(!on_own_thread() || deadline != Deadline::max(),
          "flush: called from within a store, where it would wait for itself");
  return wait_interruptibly(changed_, lock, done, deadline);
}

void WriteQueue::stop(Lock& lock) {
  give_up_on_failure();
  if (!on_own_thread()) changed_.wait(lock, [&, last = tickets_] { return written_up_to(last); });
  stopped_ = true;
  changed_.notify_all();
  if (on_own_thread()) thread_.detach();  // A store has dropped the cache.
  std::thread thread = std::move(thread_);
  if (thread.joinable()) unlocked(lock, stores_, [&] { thread.join(); });
}

void WriteQueue::work() {
  Lock lock(context_.mutex);
  while (true) {
    changed_.wait(lock, [&] {
      return stopped_ || !records_.empty() || (!requests_.empty() && !copying_ && waiters_ == 0);
    });
    if (stopped_) break;
    if (!records_.empty()) {
      send(lock);
    } else if (requests_.front().mode == Mode::kRepair && !requests_.front().parts_left) {
      // Listing a repair blocks on the stores. It is done outside `copy_out`, which steps wait for.
      list_parts(lock, requests_.front());
    } else {
      copy_out(lock, kWriteBatchBytes, true);
    }
  }
  wait_for_copying(lock);
  requests_.clear();
}

void WriteQueue::list_parts(Lock& lock, WriteRequest& request) {
  std::string scope;
  std::vector<Token> tokens;
  std::list<KeyedPart> parts_left;
  // The digest of the head spares a long sequence the work of hashing it again for each request.
  std::optional<PrefixDigest> head;
  std::optional<PrefixDigest> next_head;
  const int64_t last = std::max<int64_t>(0, request.cursor.length() - 1);
  const auto name_prefix = [&] {
    scope = request.cursor.scope();
    head = request.cursor.find_digest(block_start(std::min(request.start, last)));
    tokens = request.cursor.tokens(head ? head->position : 0);
  };
  const auto list = [&] {
    const std::vector<Part> parts = parts_of(request);
    const PrefixKeys prefix(context_.identity, scope, std::move(tokens), request.ranges, head);
    const std::vector<std::string> keys = prefix.of(parts);
    next_head = prefix.digest_at(block_start(last));
    std::vector<bool> wanted(parts.size(), request.mode != Mode::kRepair);
    for (size_t store = 0; store < stores_.size() && request.mode == Mode::kRepair; ++store) {
      if (given_up_[store]) continue;
      const auto statuses = stores_.contains_usable(store, keys);
      note_outcome(store, statuses);
      for (size_t i = 0; i < parts.size(); ++i) {
        if (statuses[i] == Status::kMissing) wanted[i] = true;
      }
    }
    for (size_t i = 0; i < parts.size(); ++i) {
      if (wanted[i]) parts_left.push_back({parts[i], keys[i]});
    }
  };
  if (best_effort(name_prefix)) {
    unlocked(lock, stores_, list);
  } else {
    stores_.count_error(kNoHeapForWrite);
  }
  if (next_head) best_effort([&] { request.cursor.leave_digest(*next_head); });
  request.parts_left = std::move(parts_left);
}

void WriteQueue::copy_out(Lock& lock, int64_t limit, bool repairs) {
  copying_ = true;
  for (auto request = requests_.begin(); request != requests_.end() && copied_bytes_ < limit;) {
    if (request->mode == Mode::kRepair && !repairs) {
      ++request;
      continue;
    }
    if (request->mode == Mode::kRepair && !request->parts_left) break;
    if (!request->parts_left) list_parts(lock, *request);
    if (!request->parts_left->empty()) {
      KeyedPart item = std::move(request->parts_left->front());
      request->parts_left->pop_front();
      const int64_t bytes = std::min(request->bytes, part_bytes(context_.model(), item.part));
      pack_part(lock, *request, std::move(item));
      request->bytes -= bytes;
      waiting_bytes_ -= bytes;
    }
    if ((request->parts_left->empty() || copied_bytes_ >= limit) &&
        std::exchange(request->reordered, false)) {
      context_.manager.index().requeue(request->cursor, block_start(request->start));
    }
    if (request->parts_left->empty()) {
      waiting_bytes_ -= request->bytes;
      request = requests_.erase(request);
    }
  }
  copying_ = false;
  changed_.notify_all();
}

void WriteQueue::pack_part(Lock& lock, WriteRequest& request, KeyedPart item) {
  PageManager& manager = context_.manager;
  PinnedPages pinned = manager.new_pins();
  GroupTable& pages = pinned.table;
  if (item.part.has_pages()) {
    best_effort([&] { pages = pages_of_part(manager.index(), request.cursor, item.part); });
    if (pages.entries.empty()) {
      if (request.mode != Mode::kReplace) return;
      return stores_.count_error("a write was dropped: its tokens left memory before their turn");
    }
  }
  PackedRecord record{request.ticket, request.mode, std::move(item.key)};
  const bool packed = unlocked(lock, stores_, [&] {
    pack(context_, item.part, record.key, pages, request.ranges, record.buffer);
  });
  for (const GroupTable::Entry& entry : pages.entries) request.reordered |= entry.page->refs() == 1;
  if (!packed) return;
  if (!best_effort([&] { records_.push_back(std::move(record)); })) {
    return stores_.count_error(kNoHeapForWrite);
  }
  copied_bytes_ += std::ssize(records_.back().buffer.bytes());
}

void WriteQueue::send(Lock& lock) {
  std::list<PackedRecord> batch;
  int64_t bytes = 0;
  while (!records_.empty() && bytes < kWriteBatchBytes) {
    batch.splice(batch.end(), records_, records_.begin());
    bytes += std::ssize(batch.back().buffer.bytes());
  }
  sending_ = std::ranges::min_element(batch, {}, &PackedRecord::ticket)->ticket;
  unlocked(lock, stores_, [&] {
    for (size_t store = 0; store < stores_.size(); ++store) send_to(store, batch);
    batch.clear();
  });
  copied_bytes_ -= bytes;
  sending_.reset();
  changed_.notify_all();
}

void WriteQueue::send_to(size_t store, const std::list<PackedRecord>& records) {
  if (given_up_[store]) return;
  std::vector<std::string> maybe_present;
  for (const PackedRecord& record : records) {
    if (record.mode != Mode::kReplace) maybe_present.push_back(record.key);
  }
  const auto present = stores_.contains_usable(store, maybe_present);
  note_outcome(store, present);
  if (given_up_[store]) return;
  auto status = present.begin();
  std::vector<std::string> keys;
  std::vector<Store::Bytes> values;
  for (const PackedRecord& record : records) {
    if (record.mode != Mode::kReplace && *status++ == Status::kOk) continue;
    keys.push_back(record.key);
    values.emplace_back(record.buffer.bytes());
  }
  note_outcome(store, stores_.put(store, keys, values));
}

void WriteQueue::note_outcome(size_t store, std::span<const Status> statuses) {
  if (closing_ && all_failed(statuses)) given_up_[store] = true;
}

}  // namespace pagedkv
