#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "pagedkv/executor.h"
#include "pagedkv/export.h"
#include "pagedkv/layer.h"
#include "pagedkv/prefetch.h"
#include "pagedkv/sequence.h"
#include "pagedkv/step.h"

namespace pagedkv {

class Store;

namespace detail {
struct Access;
struct CacheImpl;
}  // namespace detail

/// Lets live sequences grow past a cache's `memory`, into a mapped file. The file has no name, so
/// nothing is left behind however the process ends. It is only for device "cpu".
struct Spill {
  /// Required. The directory for the file. It is made if need be, and caches may share it.
  std::filesystem::path directory{};
  /// The largest size of the file in bytes, 64 GiB by default. Disk space is taken as it is needed.
  int64_t size = int64_t{64} << 30;
};

/// The options from which a `Cache` is made.
struct CacheOptions {
  /// The attention layers, in the model's order. Required, unless there are `states`.
  std::vector<Layer> layers{};
  /// Required. The budget for pages and states, in bytes. The CPU touches this memory only as it is
  /// used; keep it below `BuildInfo::memory_limit`.
  int64_t memory = 0;
  std::vector<State> states{};  ///< The recurrent tensors that each sequence has.
  int64_t page_size = 32;       ///< The tokens in a page. Multiples of 32 are the fastest.
  /// How many tokens a sequence can go back from its greatest length so far. It matters for layers
  /// with a window or a chunk, which release older keys, and for states. A state can go back only
  /// to a position that has a snapshot; after a prefix hit, that may be only the end of the hit.
  int64_t rewind = 0;
  /// Where the pages are: "cpu"; "cuda:N", which reserves all of `memory` at once; or "external",
  /// where the caller owns the tensors and pagedkv only assigns page ids.
  std::string device = "cpu";
  /// The size of a thread pool for this cache alone. With 0, it uses the pool that all caches
  /// share, which has a thread for each usable CPU.
  int64_t threads = 0;
  /// Runs the kernels on your own threads. Give this or `threads`, not both.
  std::shared_ptr<Executor> executor{};
  /// Lets live sequences grow past `memory`, into a file. Without it, `memory` is a hard limit.
  std::optional<Spill> spill{};
  /// Names the weights and the shard, and must change whenever they do. Saved sequences and stored
  /// prefixes carry it, and only a cache with the same `model_id` uses them.
  std::string model_id{};
  /// Committed prefixes are written to these in the background. `Cache::sequence` looks in them, in
  /// this order, for a longer prefix than memory has. They need a `model_id`.
  std::vector<std::shared_ptr<Store>> stores{};
};

/// The options of `Cache::sequence`, `Cache::match` and `Cache::prefetch`.
struct LookupOptions {
  /// Prefixes are shared only within one scope, such as a tenant or an adapter.
  std::string scope{};
  std::optional<int64_t> limit{};  ///< The most tokens to reuse. By default there is no limit.
  /// With false, the call looks in memory only, and so never waits for a store.
  bool stores = true;
};

/// The new tokens of one sequence in a step. Give `count` or `tokens`.
struct Append {
  /// Required. The sequence that grows. Like the spans below, it is used only during the call.
  Sequence* sequence = nullptr;
  /// The number of new tokens, at least 1. With `tokens`, leave it 0 or give their number.
  int64_t count = 0;
  /// The ids of the new tokens. Only tokens with ids can be reused by other sequences.
  std::span<const Token> tokens{};
  /// Makes the new tokens a tree. It has the index of each token's parent, which is an earlier
  /// token or -1 for a root. By default the tokens follow one another.
  std::span<const int64_t> parents{};
  /// Ranges of indexes into the new tokens, in any order and without overlap. A token in a range
  /// also sees the range's later tokens, within the layer's chunk. A prefix hit, a rewind point or
  /// an accepted path never ends inside a range. Give such tokens ids that no causal token has,
  /// such as ids derived from an image's digest. Ranges are refused in a tree that branches, and on
  /// device "external".
  std::span<const Range> bidirectional{};
};

/// The options of `Cache::step` and `Cache::fits`.
struct StepOptions {
  /// Reserves a snapshot of the states for each new token, so that a commit can end at any of them.
  bool per_token = false;
  /// On CUDA, where the step's calls enqueue their work. It must last until the step ends. The
  /// cache orders its own pages between streams; the caller's tensors are the caller's to order.
  Stream stream = nullptr;
};

/// A cache's use of memory, and its counters. `used_bytes`, `cached_bytes` and `free_bytes` add up
/// to a constant.
struct Stats {
  int64_t page_size = 0;  ///< The number of tokens in a page.
  /// The bytes that live sequences and open steps hold. A shared page counts once.
  int64_t used_bytes = 0;
  int64_t cached_bytes = 0;  ///< The bytes that are kept only for reuse, and can be evicted.
  int64_t free_bytes = 0;    ///< The rest of the budget.
  /// The bytes that live sequences and open steps hold in the spill file, outside the budget.
  int64_t spilled_bytes = 0;
  int64_t lookup_tokens = 0;  ///< The number of prompt tokens given to `Cache::sequence` so far.
  int64_t hit_tokens = 0;     ///< How many of `lookup_tokens` were reused.
  int64_t evicted_pages = 0;  ///< The number of cached pages that were evicted to make room.
  /// The number of failed calls to stores, damaged records and dropped writes.
  int64_t store_errors = 0;
};

/// A paged KV cache for one model. Its memory lasts until its last sequence and step are gone too.
/// Errors: every call throws InvalidArgument on a handle that was moved from, and in a child
/// process on a cache made before the fork; make a new one there.
/// Threads: every call may overlap with any other, but not with moving or destroying the handle.
class PAGEDKV_API Cache {
 public:
  /// Makes an empty cache.
  /// Errors: InvalidArgument for a bad option, or a budget too small for one token; IoError if the
  /// spill directory cannot be used.
  explicit Cache(CacheOptions options);
  Cache(Cache&&) noexcept;
  Cache& operator=(Cache&&) noexcept;
  /// Finishes the pending writes to the stores, but gives up on a store at its first failure.
  /// Nothing is written after that.
  ~Cache();

  /// Returns a new sequence, which starts with the longest reusable prefix of `prompt`. Its
  /// `length()` is the number of tokens reused, which never include the prompt's last one. A prefix
  /// from the stores is cut to what memory can hold. A store that fails is a miss, and counts in
  /// `store_errors`.
  /// Errors: InvalidArgument for a negative `limit`.
  [[nodiscard]] Sequence sequence(std::span<const Token> prompt = {},
                                  const LookupOptions& options = {});

  /// Returns how many tokens of `prompt` `sequence` would reuse from memory now. It holds no pages,
  /// changes no counter and asks no store.
  /// Errors: InvalidArgument for a negative `limit`.
  [[nodiscard]] int64_t match(std::span<const Token> prompt,
                              const LookupOptions& options = {}) const;

  /// Starts to load the longest stored prefix of `prompt` into cached pages, and returns at once.
  /// It takes only memory that no sequence holds, and gives it up to any step that needs it.
  /// Errors: InvalidArgument for a negative `limit`.
  Prefetch prefetch(std::span<const Token> prompt, const LookupOptions& options = {});

  /// Returns the sequence that `Sequence::save` wrote, in the scope that it had. It shares the
  /// pages in memory that hold the same bytes.
  /// Errors: IoError; BadRecord for a file that is damaged, cut short, no record, of a newer
  /// version or from another model; OutOfPages; InvalidArgument for device "external".
  [[nodiscard]] Sequence load(const std::filesystem::path& path);

  /// Waits until all that has been committed so far is in the stores, or counted in `store_errors`.
  void flush();

  /// Returns the message of the latest failure that `store_errors` counted, if there was one.
  [[nodiscard]] std::optional<std::string> last_store_error() const;

  /// Opens a step that appends the batch's tokens. It reserves pages for the whole batch, or for
  /// none of it.
  /// Errors: OutOfPages; InvalidArgument for an empty batch, or a sequence that is closed, from
  /// another cache, named twice or in another open step; IoError if the disk has no room for pages
  /// that spill.
  [[nodiscard]] Step step(std::span<const Append> batch, const StepOptions& options = {});

  /// Returns whether `step` would find its pages now, in `memory` or within the size of `spill`.
  /// Errors: InvalidArgument, as for `step`.
  [[nodiscard]] bool fits(std::span<const Append> batch, const StepOptions& options = {}) const;

  /// Forgets the pages that are kept only for reuse, and gives unused memory and spill space back
  /// to the system.
  void drop_cached();

  /// Returns the use of memory and the counters, all from one moment.
  [[nodiscard]] Stats stats() const;

  /// For device "external", returns how many pages the caller's tensors must have room for. Every
  /// page id is less than this.
  /// Errors: InvalidArgument on any other device.
  [[nodiscard]] int64_t page_count() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::CacheImpl> impl_;
};

}  // namespace pagedkv
