// Runs the checker of src/pages/invariants.h on a cache, from its public handles.
#pragma once

#include <pagedkv/cache.h>

#include <memory>
#include <string>

namespace pagedkv::test {

/// It does not keep the cache alive. Any thread may use it at any time, also while steps are open.
class Invariants {
 public:
  /// The handle of a cache hides its contents, so this opens and closes an empty sequence.
  explicit Invariants(Cache& cache) : Invariants(cache.sequence()) {}
  explicit Invariants(const Sequence& sequence);

  /// Describes the first broken invariant. Empty if all hold, and for a cache that is gone or was
  /// inherited through a fork.
  [[nodiscard]] std::string broken() const;
  /// Fails the running test if one is broken.
  void expect_after(const char* operation) const;

 private:
  std::weak_ptr<detail::CacheImpl> cache_;
};

}  // namespace pagedkv::test
