#pragma once

#include <memory>

#include "pagedkv/export.h"

namespace pagedkv {

namespace detail {
struct Access;
struct PrefetchImpl;
}  // namespace detail

/// A load from the stores that `Cache::prefetch` has started. The handle holds no page, and
/// destroying it cancels nothing.
/// Errors: every call throws InvalidArgument on a handle that was moved from, and in a child
/// process on one made before the fork.
/// Threads: every call may overlap with any other, but not with moving or destroying the handle.
class PAGEDKV_API Prefetch {
 public:
  Prefetch(Prefetch&&) noexcept;
  Prefetch& operator=(Prefetch&&) noexcept;
  ~Prefetch();

  /// Returns whether the load has ended, whatever it found. `Cache::match` then tells how much of
  /// the prompt is in memory.
  [[nodiscard]] bool done() const;
  /// Blocks until the load has ended.
  void wait() const;

 private:
  friend struct detail::Access;

  explicit Prefetch(std::unique_ptr<detail::PrefetchImpl> impl);

  std::unique_ptr<detail::PrefetchImpl> impl_;
};

}  // namespace pagedkv
