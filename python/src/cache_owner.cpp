#include "cache_owner.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <functional>
#include <future>
#include <thread>
#include <utility>

#include "cache/shutdown.h"
#include "gil.h"

namespace pagedkv::python {
namespace {

using Clock = std::chrono::steady_clock;
using SharedCache = std::shared_ptr<CacheAndStores>;
using PythonStores = std::vector<std::shared_ptr<PythonStore>>;

// How long a Python store may stay silent. After a drop its writes go on all the same, and at exit
// they are lost.
constexpr std::chrono::seconds kSilenceAtDrop{1};
constexpr std::chrono::seconds kSilenceAtExit{30};
constexpr std::chrono::milliseconds kSignalPeriod{50};

// The GIL guards these. The lists are never destroyed, since caches may outlive static objects.
auto& owners_of_python_stores = *new std::vector<CacheOwner*>();
auto& caches_with_stores = *new std::vector<std::weak_ptr<CacheAndStores>>();
bool gave_up_at_exit = false;

/// Whether nothing is left to write or to fetch.
bool is_drained(CacheAndStores& parts) noexcept try {
  return drain(parts.cache, std::chrono::milliseconds(0));
} catch (const std::exception&) {
  return true;  // It is inherited from before a fork, and its writes are the parent's.
}

void disconnect(const PythonStores& stores) {
  for (const auto& store : stores) store->disconnect();
}

/// Drains the cache on a new thread. With `last`, that also lets go of the Python stores.
std::future<void> drain_in_background(SharedCache parts, bool last) {
  std::promise<void> done;
  std::future<void> result = done.get_future();
  std::thread([parts = std::move(parts), last, done = std::move(done)]() mutable {
    drain(parts->cache);
    if (last && !parts->python_stores.empty()) with_gil([&] { disconnect(parts->python_stores); });
    parts.reset();
    done.set_value();
  }).detach();
  return result;
}

/// Returns false once `stop()` is true, or the Python `stores`, if any, were silent for `patience`.
bool wait_for(const std::future<void>& drained, const PythonStores& stores,
              Clock::duration patience, const std::function<bool()>& stop) {
  int64_t known_answers = 0;
  for (Clock::time_point answered = Clock::now(); !stop();) {
    const ReleasedGil released;
    if (drained.wait_for(kSignalPeriod) == std::future_status::ready) return true;
    int64_t answers = 0;
    for (const auto& store : stores) answers += store->answers();
    // Without a call into Python, it is a built-in store that takes its time, which is bounded.
    if (std::exchange(known_answers, answers) != answers || !any_inside_with_gil()) {
      answered = Clock::now();
    }
    if (!stores.empty() && Clock::now() - answered > patience) return false;
  }
  return false;
}

/// A destructor cannot raise KeyboardInterrupt, so this leaves the signal for the code after it.
bool ctrl_c_is_pending() {
  if (PyOS_InterruptOccurred() == 0) return false;
  PyErr_SetInterrupt();
  return true;
}

bool handler_raised() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  return false;
}

}  // namespace

CacheOwner::CacheOwner(CacheAndStores parts)
    : parts_(std::make_shared<CacheAndStores>(std::move(parts))) {
  if (!parts_->has_stores) return;
  std::erase_if(caches_with_stores, [](const auto& cache) { return cache.expired(); });
  caches_with_stores.push_back(parts_);
  if (!parts_->python_stores.empty()) owners_of_python_stores.push_back(this);
}

void CacheOwner::start_collection(bool full) noexcept try {
  shown_ = is_flushed(parts_->cache);
  // The last tokens of an open sequence wait for a flush, and nobody would ever ask for one if only
  // the store keeps the cache alive.
  if (!shown_ && full && ++idle_collections_ == 2) {
    std::thread([parts = parts_] { parts->cache.flush(); }).detach();
  }
} catch (const std::exception&) {
  shown_ = false;  // The process has just forked, or no thread could be started.
}

int CacheOwner::traverse(visitproc visit, void* arg) const {
  if (finalized_ || !shown_) return 0;
  for (const auto& store : parts_->python_stores) Py_VISIT(store->object().ptr());
  return 0;
}

void CacheOwner::finalize() noexcept try {
  if (parts_->python_stores.empty()) return;
  finalized_ = true;
  if (is_drained(*parts_)) return disconnect(parts_->python_stores);
  drain_in_background(parts_, true);
} catch (const std::exception&) {
  disconnect(parts_->python_stores);  // No thread could be started, so the writes are dropped.
}

CacheOwner::~CacheOwner() {
  if (!parts_->has_stores) return;
  std::erase(owners_of_python_stores, this);
  try {
    if (!is_drained(*parts_)) {
      const PythonStores stores = parts_->python_stores;
      const std::future<void> drained = drain_in_background(std::move(parts_), true);
      if (finalized_ || inside_with_gil() || gave_up_at_exit) return;
      wait_for(drained, stores, kSilenceAtDrop, ctrl_c_is_pending);
      return;
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it then ends on this thread.
  }
  if (parts_ != nullptr) disconnect(parts_->python_stores);
  const ReleasedGil released;
  parts_.reset();
}

void note_collection(bool starts, int generation) {
  if (generation == 0) return;  // These are too frequent to take each cache's lock.
  for (CacheOwner* owner : owners_of_python_stores) {
    starts ? owner->start_collection(generation == 2) : owner->end_collection();
  }
}

bool finish_writes() {
  if (gave_up_at_exit) return true;  // A worker of multiprocessing may come here twice.
  std::vector<std::pair<std::future<void>, PythonStores>> drains;
  for (const auto& cache : caches_with_stores) {
    SharedCache parts = cache.lock();
    if (parts == nullptr) continue;
    PythonStores stores = parts->python_stores;
    // Even an idle cache goes to a thread: this may be its last reference by now.
    drains.emplace_back(drain_in_background(std::move(parts), false), std::move(stores));
  }
  gave_up_at_exit = true;  // It stays true if a handler raises.
  const bool finished = std::ranges::all_of(drains, [](const auto& each) {
    return wait_for(each.first, each.second, kSilenceAtExit, handler_raised);
  });
  gave_up_at_exit = !finished;
  return finished;
}

void shut_down() {
  stop_calling_python();
  // Even then, threads that are about to take the GIL must get it while Python is whole.
  const Clock::time_point deadline =
      Clock::now() + (gave_up_at_exit ? kSignalPeriod : Clock::duration(kSilenceAtExit));
  while (any_inside_with_gil() && Clock::now() < deadline && !handler_raised()) {
    const ReleasedGil released;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void forget_caches() {
  caches_with_stores.clear();
  owners_of_python_stores.clear();
  gave_up_at_exit = false;
}

}  // namespace pagedkv::python
