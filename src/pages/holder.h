// Helpers for the objects that keep references to pages while the cache's lock is free.
#pragma once

#include <mutex>
#include <optional>

namespace pagedkv {

/// Keeps an object on one of the `PageManager`'s circular lists, through which compaction and the
/// invariant checker find every reference. Joining, moving and leaving need the cache's lock.
class HolderLink {
 public:
  HolderLink() = default;
  HolderLink(HolderLink&& other) noexcept;
  ~HolderLink();

  /// Call it once, with the head of a list.
  void link_after(HolderLink& other) noexcept;

  /// Calls `visit` with each member of the list that this is the head of. All must be `Holder`s.
  template <class Holder, class Visit>
  void for_each(const Visit& visit) const {
    for (const HolderLink* link = next_; link != this; link = link->next_) {
      visit(static_cast<const Holder&>(*link));
    }
  }

 private:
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
