// Helpers for the objects that keep references to pages while the cache's lock is free.
#pragma once

#include <mutex>
#include <optional>

namespace pagedkv {

/// Keeps an object on one of the `PageManager`'s circular lists, through which the invariant
/// checker finds every reference. Joining, moving and leaving need the cache's lock.
class HolderLink {
 public:
  HolderLink() = default;
  HolderLink(HolderLink&& other) noexcept;
  ~HolderLink();

  /// Call it once, with the head of a list.
  void link_after(HolderLink& other) noexcept;

 private:
  friend class InvariantChecker;

  void unlink() noexcept;

  HolderLink* previous_ = this;
  HolderLink* next_ = this;
};

/// References that are used outside the cache's lock. Fill it with the lock held, and let it go out
/// of scope with the lock free: the destructor takes the lock to release them.
template <class Holder>
class ReleaseUnderLock : public std::optional<Holder> {
 public:
  explicit ReleaseUnderLock(std::mutex& mutex) : mutex_(mutex) {}
  ReleaseUnderLock(const ReleaseUnderLock&) = delete;
  ReleaseUnderLock& operator=(const ReleaseUnderLock&) = delete;
  ~ReleaseUnderLock() {
    if (!this->has_value()) return;
    const std::scoped_lock lock(mutex_);
    this->reset();
  }

 private:
  std::mutex& mutex_;
};

}  // namespace pagedkv
