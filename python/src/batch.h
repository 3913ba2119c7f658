// The batch of `Cache.step` and `Cache.fits`.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "arguments.h"
#include "pagedkv/cache.h"

namespace pagedkv::python {

/// The appends of a step, and everything that they point to.
class Batch {
 public:
  /// Without `with_ids`, token ids are only counted: a scheduler asks `fits` once for each request.
  Batch(nb::handle batch, const char* call, bool with_ids);

  void set_parents(nb::handle parents);
  void set_bidirectional(nb::handle ranges);

  [[nodiscard]] const std::vector<Append>& appends() const { return appends_; }

  /// Only for a batch that the cache has accepted: any other may overflow.
  [[nodiscard]] int64_t tokens() const;

 private:
  void add(nb::object key, nb::handle value, const char* call, bool with_ids);
  Append& append_of(const Sequence& sequence, Argument argument);

  std::vector<nb::object> sequences_;
  std::vector<std::vector<int64_t>> lists_;  // Growing it moves the lists, not their elements.
  std::vector<std::vector<Range>> ranges_;
  std::vector<Append> appends_;
  size_t next_ = 0;                                           // Where `append_of` looks first.
  std::unordered_map<const Sequence*, Append*> by_sequence_;  // Filled at its first use.
};

}  // namespace pagedkv::python
