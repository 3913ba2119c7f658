// The calls that move sequences to and from files and stores.
#include <algorithm>
#include <chrono>
#include <utility>

#include "base/check.h"
#include "base/interrupt.h"
#include "cache/impl.h"
#include "cache/shutdown.h"
#include "tiers/saved/saved_sequence.h"

namespace pagedkv {
namespace {

void check_path(std::string_view call, const std::filesystem::path& path) {
  require(!path.empty() && path.native().find('\0') == std::string::npos, call,
          ": path is empty or holds a null byte; give the name of a file");
}

}  // namespace

bool detail::CacheImpl::reserve(PendingLoad& load) {
  const auto locked = lock_for_pages("load", [&](std::unique_lock<std::mutex>& held) {
    while (stores && stores->make_room(held, load.missing(), 0, false)) {
    }
    return load.missing();
  });
  if (!load.fits()) return false;
  load.reserve();
  return true;
}

void Sequence::save(const std::filesystem::path& path) const {
  require(impl_ != nullptr, "save: the sequence is closed");
  detail::CacheImpl& cache = *impl_->cache;
  check_path("save", path);
  static_cast<void>(cache.storage("save"));
  ReleaseUnderLock<SequencePages> fork(cache.mutex);
  auto lock = cache.lock("save");
  require(impl_->pages.has_value(), "save: the sequence is closed");
  fork.emplace(cache.manager.fork(*impl_->pages, impl_->pages->length));
  lock.unlock();
  save_sequence(*cache.context, *fork, path);
}

Sequence Cache::load(const std::filesystem::path& path) {
  detail::CacheImpl& cache = detail::impl_of("load", impl_);
  cache.check_process("load");
  check_path("load", path);
  static_cast<void>(cache.storage("load"));
  auto sequence = std::make_shared<detail::SequenceImpl>(impl_);
  load_sequence(*cache.context, path, sequence->pages);
  const auto lock = cache.lock("load");
  if (cache.stores) cache.stores->opened(*sequence->pages);
  return detail::Access::wrap(std::move(sequence));
}

void Cache::flush() {
  detail::CacheImpl& cache = detail::impl_of("flush", impl_);
  auto lock = cache.lock("flush");
  if (cache.stores) cache.stores->flush(lock);
}

bool is_flushed(const Cache& cache) {
  detail::CacheImpl& impl = detail::impl_of("is_flushed", detail::Access::impl(cache));
  const auto lock = impl.lock("is_flushed");
  return !impl.stores || impl.stores->is_flushed();
}

bool drain(Cache& cache, std::optional<std::chrono::milliseconds> timeout) {
  constexpr std::chrono::milliseconds kForever = std::chrono::years(100);  // More would overflow.
  detail::CacheImpl& impl = detail::impl_of("drain", detail::Access::impl(cache));
  const auto wait = std::clamp(timeout.value_or(kForever), {}, kForever);
  const Deadline deadline = wait == kForever ? Deadline::max() : Deadline::clock::now() + wait;
  auto lock = impl.lock("drain");
  return !impl.stores || impl.stores->drain(lock, deadline);
}

std::optional<std::string> Cache::last_store_error() const {
  const detail::CacheImpl& cache = detail::impl_of("last_store_error", impl_);
  cache.check_process("last_store_error");
  return cache.stores ? cache.stores->last_error() : std::nullopt;
}

}  // namespace pagedkv
