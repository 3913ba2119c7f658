// What the stores have of one prompt, as far as one look-up has found out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "tiers/prefixes/prefix_records.h"
#include "tiers/prefixes/store_set.h"

namespace pagedkv {

/// For one thread, outside the cache's lock.
class StoredParts {
 public:
  /// Gets a record whose header is that of the part, on any of the cache's threads.
  /// Errors: BadRecord, which counts against the store.
  using Unpack = std::function<void(const Part&, const RecordReader&)>;
  /// Makes one call to a store. It may throw before or after, to end the look-up.
  using StoreCaller = std::function<void(const std::function<void()>& call)>;

  StoredParts(const TransferContext& context, StoreSet& stores, const StoreCaller& call_store,
              PrefixKeys keys)
      : context_(context),
        stores_(stores),
        call_store_(call_store),
        keys_(std::move(keys)),
        down_(stores.size()) {}

  /// The prompt's bidirectional ranges, as far as they are known.
  [[nodiscard]] const BidirectionalRanges& ranges() const { return keys_.ranges(); }
  /// This changes the keys of parts, so they must all be probed again.
  void set_ranges(BidirectionalRanges ranges) {
    keys_.set_ranges(std::move(ranges));
    stores_with_.clear();
  }

  /// Learns which stores have the parts that have not been asked for yet.
  void probe(std::vector<Part> parts);

  /// Whether a store claimed `part` when probed, and has not failed since. This asks no store.
  [[nodiscard]] bool has(const Part& part) const { return first_store_with(part).has_value(); }

  /// The longest record that it `has` of `group` in the block from `start` on.
  [[nodiscard]] std::optional<Part> longest_in_block(size_t group, int64_t start) const;

  /// Returns whether every part was unpacked. A store that fails to give a part is not asked for it
  /// again. The call goes on past a failure, so that one round finds all that must be stored again.
  bool fetch(std::span<const Part> parts, const Unpack& unpack);

 private:
  /// The first store that may still have `part`.
  [[nodiscard]] std::optional<size_t> first_store_with(const Part& part) const;
  void fetch_batch(size_t store, std::span<const Part> parts, const Unpack& unpack,
                   std::set<Part>& unpacked);

  const TransferContext& context_;
  StoreSet& stores_;
  const StoreCaller& call_store_;
  PrefixKeys keys_;
  std::vector<bool> down_;  // [store]: it failed outright, and is not waited for again.
  std::map<Part, std::vector<size_t>> stores_with_;
  std::vector<Buffer> buffers_;
};

}  // namespace pagedkv
