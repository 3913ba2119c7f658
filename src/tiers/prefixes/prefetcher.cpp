#include "tiers/prefixes/prefetcher.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <system_error>

#include "base/interrupt.h"
#include "tiers/prefixes/lookup.h"

namespace pagedkv {
namespace {

// They mostly wait, so their number follows from a store's latency and not from the CPUs.
constexpr size_t kPrefetchThreads = 8;
constexpr size_t kMaxWaitingPrefetches = 4096;
// In a cache that stays full, a prefetch would otherwise read the same records for ever.
constexpr int kPrefetchAttempts = 3;

}  // namespace

Prefetcher::Prefetcher(const TransferContext& context, StoreSet& stores, WriteQueue& writes)
    : context_{context.mutex,    context.manager,
               context.backend,  executor_,
               context.identity, [this](PendingLoad& load) { return reserve(load); }},
      stores_(stores),
      writes_(writes) {}

void Prefetcher::add(std::string scope, std::vector<Token> prompt, int64_t longest,
                     std::promise<void> done) {
  if (cancelled_) return done.set_value();
  if (waiting_.size() >= kMaxWaitingPrefetches || !start_thread()) {
    stores_.count_error("a prefetch was dropped: too many wait, or no thread could be started");
    return done.set_value();
  }
  waiting_.push_back({std::move(scope), std::move(prompt), longest, std::move(done)});
  changed_.notify_all();
}

// Returns whether there is any thread.
bool Prefetcher::start_thread() try {
  if (threads_.size() < std::min(kPrefetchThreads, running_.size() + waiting_.size() + 1)) {
    threads_.emplace_back([this, owner = owner_.lock()] { work(); });
  }
  return true;
} catch (const std::system_error&) {
  return !threads_.empty();
}

void Prefetcher::work() {
  Lock lock(context_.mutex);
  while (true) {
    changed_.wait(lock, [&] { return cancelled_ || !waiting_.empty(); });
    if (cancelled_) return;
    const auto job = waiting_.begin();
    running_.splice(running_.end(), waiting_, job);
    for (int attempts = 1;; ++attempts) {
      changed_.wait(lock, [&] { return takers_ == 0; });
      if (cancelled_) break;
      attempt(lock, *job);
      if (!std::exchange(job->revoked, false) || cancelled_) break;
      if (attempts < kPrefetchAttempts) continue;
      stores_.count_error("a prefetch was dropped: steps kept needing its pages");
      break;
    }
    job->done.set_value();
    running_.erase(job);
    changed_.notify_all();
  }
}

void Prefetcher::attempt(Lock& lock, Job& job) {
  try {
    const std::span<const Token> wanted = std::span(job.prompt).first(job.longest);
    job.hit.emplace(context_.manager.open(job.scope, wanted, false));
    lock.unlock();
    const auto fits = [&](std::span<const int64_t> counts) {
      return context_.manager.pool().fits_in_memory(counts);  // A spilled page is never cached.
    };
    const auto call = [&](const std::function<void()>& in_store) { call_store(job, in_store); };
    look_up(context_, stores_, {job.scope, job.prompt, job.longest, fits, call}, job.hit, job.load);
  } catch (const Interrupted&) {  // NOLINT(bugprone-empty-catch): `job.revoked` tells the caller.
  } catch (const std::exception& error) {
    stores_.count_error(error.what());
  }
  if (!lock) lock.lock();
  release(job);
  changed_.notify_all();
}

void Prefetcher::call_store(Job& job, const std::function<void()>& call) {
  const auto set_in_store = [&](bool in_store) {
    const Lock lock(context_.mutex);
    job.in_store = in_store && !job.revoked;
    if (job.revoked) throw Interrupted("the prefetch has lost its pages");
    changed_.notify_all();
  };
  set_in_store(true);
  call();
  set_in_store(false);
}

bool Prefetcher::reserve(PendingLoad& load) {
  Lock lock(context_.mutex);
  const Pool& pool = context_.manager.pool();
  const auto bytes = static_cast<double>(load.missing_bytes());
  while (true) {
    writes_.make_room(lock, bytes, pool.fits_in_memory(load.missing()));
    if (!pool.needs_withheld(load.missing())) break;
    // A step that holds the mutex of `drop_cached` may be waiting for this job, so it polls.
    changed_.wait_for(lock, std::chrono::milliseconds(1));
  }
  if (!pool.fits_in_memory(load.missing())) return false;
  load.reserve();
  return true;
}

void Prefetcher::release(Job& job) noexcept {
  job.in_store = false;
  job.load.reset();
  if (job.hit) context_.manager.close(*job.hit);
  job.hit.reset();
}

std::unordered_map<const Page*, int64_t> Prefetcher::references() const {
  std::unordered_map<const Page*, int64_t> refs;
  const auto count = [&](const SequencePages& sequence) {
    for (const GroupTable& table : sequence.tables) {
      for (const GroupTable::Entry& entry : table.entries) ++refs[entry.page.get()];
    }
    for (const Snapshot& snapshot : sequence.snapshots) ++refs[snapshot.page.get()];
  };
  for (const Job& job : running_) {
    if (job.hit) count(*job.hit);
    if (job.load) count(job.load->sequence());
  }
  refs.erase(nullptr);  // A load may have yet to take some.
  return refs;
}

bool Prefetcher::holds_pages() const { return !references().empty(); }

std::vector<const Page*> Prefetcher::own_pages() const {
  std::vector<const Page*> pages;
  for (const auto& [page, count] : references()) {
    if (page->refs() == count) pages.push_back(page);
  }
  return pages;
}

void Prefetcher::take_pages_back(Lock& lock) {
  ++takers_;
  // A job that is not in a store is copying, which is soon done.
  changed_.wait(lock, [&] {
    for (Job& job : running_) {
      job.revoked |= job.hit.has_value();
      if (job.in_store) release(job);
    }
    return std::ranges::none_of(running_, [](const Job& job) { return job.hit.has_value(); });
  });
  --takers_;
  changed_.notify_all();
}

void Prefetcher::cancel_all() {
  cancelled_ = true;
  for (Job& job : waiting_) job.done.set_value();
  waiting_.clear();
  for (Job& job : running_) job.revoked = true;
  changed_.notify_all();
}

bool Prefetcher::cancel(Lock& lock, Deadline deadline) {
  cancel_all();
  return wait_interruptibly(
      changed_, lock, [&] { return idle(); }, deadline);
}

void Prefetcher::stop(Lock& lock) {
  cancel_all();
  std::vector<std::thread> threads = std::move(threads_);
  lock.unlock();
  for (std::thread& thread : threads) {
    // A store may have dropped the cache, on one of these threads.
    thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
  }
  lock.lock();
}

}  // namespace pagedkv
