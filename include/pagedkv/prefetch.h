#pragma once

#include <memory>

#include "pagedkv/export.h"

namespace pagedkv {

namespace detail {
struct Access;
struct PrefetchImpl;
}  // namespace detail

/// What `Cache::prefetch` has started. Dropping it cancels nothing, and it holds no page.
/// Errors: every call throws InvalidArgument on a handle that was moved from, and in a child
/// process on one made before the fork.
/// Threads: every call may overlap with any other, but not with moving or destroying the handle.
class PAGEDKV_API Prefetch {
 public:
  Prefetch(Prefetch&&) noexcept;
  Prefetch& operator=(Prefetch&&) noexcept;
  ~Prefetch();

  /// Whether it has ended, with or without a hit. `Cache::match` then tells what memory has.
  [[nodiscard]] bool done() const;
  /// Returns once it is `done`.
  void wait() const;

 private:
  friend struct detail::Access;

  explicit Prefetch(std::unique_ptr<detail::PrefetchImpl> impl);

  std::unique_ptr<detail::PrefetchImpl> impl_;
};

}  // namespace pagedkv
