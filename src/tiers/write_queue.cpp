#include "tiers/write_queue.h"

#include <algorithm>
#include <exception>
#include <system_error>

#include "base/best_effort.h"
#include "base/check.h"

namespace pagedkv {
namespace {

using Kind = Part::Kind;
using Status = Store::Status;

constexpr size_t kMaxJobs = 1024;
constexpr int64_t kMaxCopiedBytes = int64_t{256} << 20;
constexpr int64_t kWriteBatchBytes = int64_t{4} << 20;

/// Runs `action` outside the lock. Returns false if it threw.
template <class Action>
bool unlocked(WriteQueue::Lock& lock, const Action& action) {
  bool done = true;
  lock.unlock();
  try {
    action();
  } catch (const std::exception&) {
    done = false;
  }
  lock.lock();
  return done;
}

/// The pages in which the index has `part`, on the path to `node`. Empty if any is gone.
GroupTable find_pages(const PrefixNode* node, const Part& part, int64_t page_size) {
  GroupTable table;
  const Range rows = part.rows();
  for (; node->stop() > rows.start; node = node->parent) {
    if (part.kind == Kind::kStates) {
      if (node->stop() == part.stop && node->snapshot != nullptr)
        return {{{0, node->snapshot}}, {}};
      continue;
    }
    const bool last_in_page = node->stop() >= rows.stop || node->stop() % page_size == 0;
    if (node->start >= rows.stop || !last_in_page) continue;
    const int64_t index = node->start / page_size;
    Page* page = node->pages[part.group];
    if (page == nullptr || page->first > std::max<int64_t>(rows.start - index * page_size, 0)) {
      return {};
    }
    table.entries.push_back({index, page});
  }
  std::ranges::reverse(table.entries);
  return table;
}

void pack(const Site& site, const Part& part, const std::string& key, const GroupTable& pages,
          Buffer& buffer) {
  RecordWriter record(part_header(site, part, key), buffer);
  if (part.kind == Kind::kStates) write_snapshot(site, record, 0, *pages.entries[0].page);
  if (part.kind == Kind::kBlock) {
    const Range rows = part.rows();
    std::vector<Run> runs;
    append_runs(runs, pages, site.model().page_size, rows, 0);
    for (const size_t layer : layers_of(site.model(), part.group)) {
      write_rows(site, record, layer, runs, {0, rows.stop - rows.start});
    }
  }
  record.finish();
}

}  // namespace

std::vector<Part> WriteQueue::parts_of(const Job& job) const {
  const Model& model = site_.model();
  const int64_t length = job.cursor.length;
  const int64_t end = job.tail ? length : block_start(length);
  std::vector<Part> parts;
  for (int64_t start = block_start(job.start); start < end; start += kBlockTokens) {
    for (size_t group = 0; group < model.groups.size(); ++group) {
      parts.push_back({Kind::kBlock, std::min(start + kBlockTokens, end), group});
    }
  }
  if (job.states) {
    parts.push_back({Kind::kStates, length});
    parts.push_back({Kind::kMarker, block_start(length - 1)});
  }
  return parts;
}

void WriteQueue::add(History& history, int64_t start, bool tail, Mode mode) {
  if (stopped_ || (!tail && block_start(history.cursor.length) <= start)) return;
  const bool states = tail && !history.snapshots.empty() && history.cursor.length == history.length;
  Job job{++tickets_, mode, history.cursor, start, tail, states};
  const std::vector<Part> parts = parts_of(job);
  if (parts.empty()) return;
  try {
    if (!thread_.joinable()) thread_ = std::thread([this, owner = owner_.lock()] { work(); });
  } catch (const std::system_error&) {
    return stores_.count_errors(1);
  }
  // Repairs leave half of the queue to new tokens.
  if (mode == Mode::kRepair && jobs_.size() >= kMaxJobs / 2) return;
  if (jobs_.size() >= kMaxJobs) return stores_.count_errors(1);
  if (mode != Mode::kRepair) {
    site_.books.index().offer_pages(history, block_start(start));
    for (const Part& part : parts) job.bytes += part_bytes(site_.model(), part);
  }
  if (states) site_.books.index().offer_snapshot(history);
  jobs_.push_back(std::move(job));
  PrefixIndex::pin(history.cursor);
  waiting_bytes_ += jobs_.back().bytes;
  changed_.notify_all();
}

void WriteQueue::settle(Lock& lock) {
  if (!copying_) return;
  ++waiters_;
  changed_.wait(lock, [&] { return !copying_; });
  --waiters_;
  changed_.notify_all();
}

void WriteQueue::make_room(Lock& lock, double bytes, bool fit) {
  const Pool& pool = site_.books.pool();
  const auto not_live = static_cast<double>(pool.capacity() - pool.used_bytes());
  // Twice the bytes, since slabs are not always full. Older pages go first, unless they were used
  // often: the eviction policy lets those grow 8 times as old.
  const bool evicts = not_live - static_cast<double>(pool.cached_bytes()) < 2 * bytes;
  const bool reaches_jobs = not_live < 8 * (bytes + static_cast<double>(waiting_bytes_));
  if (idle() || (fit && !(evicts && reaches_jobs))) return;
  settle(lock);
  copy_out(lock, kMaxCopiedBytes, false);
}

void WriteQueue::flush(Lock& lock) {
  require(!on_own_thread(), "flush: called from within a store, where it would wait for itself");
  const auto earlier = [last = tickets_](const auto& item) { return item.ticket <= last; };
  changed_.wait(lock, [&, last = tickets_] {
    return sending_.value_or(last + 1) > last && std::ranges::none_of(jobs_, earlier) &&
           std::ranges::none_of(copies_, earlier);
  });
}

void WriteQueue::stop(Lock& lock) {
  closing_ = true;
  if (!on_own_thread()) flush(lock);
  stopped_ = true;
  changed_.notify_all();
  if (on_own_thread()) thread_.detach();  // A store has dropped the cache.
  std::thread thread = std::move(thread_);
  if (thread.joinable()) unlocked(lock, [&] { thread.join(); });
}

void WriteQueue::work() {
  Lock lock(site_.mutex);
  while (true) {
    changed_.wait(lock, [&] {
      return stopped_ || !copies_.empty() || (!jobs_.empty() && !copying_ && waiters_ == 0);
    });
    if (stopped_) break;
    if (!copies_.empty()) {
      send(lock);
    } else if (jobs_.front().mode == Mode::kRepair && !jobs_.front().items) {
      list_items(lock, jobs_.front());  // It waits for the stores, so nobody may wait for it.
    } else {
      copy_out(lock, kWriteBatchBytes, true);
    }
  }
  settle(lock);
  for (const Job& job : std::exchange(jobs_, {})) site_.books.index().unpin(job.cursor);
}

void WriteQueue::list_items(Lock& lock, Job& job) {
  std::string scope;
  std::vector<Token> tokens;
  std::list<Item> items;
  const auto name_prefix = [&] {
    scope = PrefixIndex::scope(job.cursor);
    tokens = PrefixIndex::tokens(job.cursor);
  };
  const auto list = [&] {
    const std::vector<Part> parts = parts_of(job);
    const auto keys = PrefixKeys(site_.identity, scope, std::move(tokens)).of(parts);
    std::vector<bool> wanted(parts.size(), job.mode != Mode::kRepair);
    for (size_t store = 0; store < stores_.size() && job.mode == Mode::kRepair; ++store) {
      if (given_up_[store]) continue;
      const auto statuses = stores_.holds_sound(store, keys);
      note_outcome(store, statuses);
      for (size_t i = 0; i < parts.size(); ++i) {
        if (statuses[i] == Status::kMissing) wanted[i] = true;
      }
    }
    for (size_t i = 0; i < parts.size(); ++i) {
      if (wanted[i]) items.push_back({parts[i], keys[i]});
    }
  };
  if (!best_effort(name_prefix) || !unlocked(lock, list)) stores_.count_errors(1);
  job.items = std::move(items);
}

void WriteQueue::copy_out(Lock& lock, int64_t limit, bool repairs) {
  copying_ = true;
  for (auto job = jobs_.begin(); job != jobs_.end() && copied_bytes_ < limit;) {
    if (job->mode == Mode::kRepair && !repairs) {
      ++job;
      continue;
    }
    if (job->mode == Mode::kRepair && !job->items) break;
    if (!job->items) list_items(lock, *job);
    if (!job->items->empty()) {
      Item item = std::move(job->items->front());
      job->items->pop_front();
      const int64_t bytes = std::min(job->bytes, part_bytes(site_.model(), item.part));
      copy_item(lock, *job, std::move(item));
      job->bytes -= bytes;
      waiting_bytes_ -= bytes;
    }
    if ((job->items->empty() || copied_bytes_ >= limit) && std::exchange(job->reordered, false)) {
      site_.books.index().requeue(job->cursor);
    }
    if (job->items->empty()) {
      waiting_bytes_ -= job->bytes;
      site_.books.index().unpin(job->cursor);
      job = jobs_.erase(job);
    }
  }
  copying_ = false;
  changed_.notify_all();
}

void WriteQueue::copy_item(Lock& lock, Job& job, Item item) {
  GroupTable pages;
  if (item.part.kind != Kind::kMarker) {
    best_effort([&] { pages = find_pages(job.cursor.node, item.part, site_.model().page_size); });
    if (pages.entries.empty()) return stores_.count_errors(job.mode == Mode::kReplace ? 1 : 0);
  }
  Pool& pool = site_.books.pool();
  Copy copy{job.ticket, job.mode, std::move(item.key)};
  for (const GroupTable::Entry& entry : pages.entries) pool.acquire(entry.page);
  const bool packed = unlocked(lock, [&] { pack(site_, item.part, copy.key, pages, copy.record); });
  for (const GroupTable::Entry& entry : pages.entries) {
    job.reordered |= entry.page->refs == 1;
    pool.release(entry.page);
  }
  if (!packed || !best_effort([&] { copies_.push_back(std::move(copy)); })) {
    return stores_.count_errors(1);
  }
  copied_bytes_ += std::ssize(copies_.back().record.bytes());
}

void WriteQueue::send(Lock& lock) {
  std::list<Copy> batch;
  int64_t bytes = 0;
  while (!copies_.empty() && bytes < kWriteBatchBytes) {
    batch.splice(batch.end(), copies_, copies_.begin());
    bytes += std::ssize(batch.back().record.bytes());
  }
  sending_ = std::ranges::min_element(batch, {}, &Copy::ticket)->ticket;
  const bool sent = unlocked(lock, [&] {
    for (size_t store = 0; store < stores_.size(); ++store) send_to(store, batch);
    batch.clear();
  });
  if (!sent) stores_.count_errors(1);
  copied_bytes_ -= bytes;
  sending_.reset();
  changed_.notify_all();
}

void WriteQueue::send_to(size_t store, const std::list<Copy>& copies) {
  if (given_up_[store]) return;
  std::vector<std::string> doubtful;
  for (const Copy& copy : copies) {
    if (copy.mode != Mode::kReplace) doubtful.push_back(copy.key);
  }
  const auto present = stores_.holds_sound(store, doubtful);
  auto status = present.begin();
  std::vector<std::string> keys;
  std::vector<Store::Bytes> values;
  for (const Copy& copy : copies) {
    if (copy.mode != Mode::kReplace && *status++ == Status::kOk) continue;
    keys.push_back(copy.key);
    values.emplace_back(copy.record.bytes());
  }
  note_outcome(store, stores_.put(store, keys, values));
}

void WriteQueue::note_outcome(size_t store, std::span<const Status> statuses) {
  if (closing_ && all_failed(statuses)) given_up_[store] = true;
}

}  // namespace pagedkv
