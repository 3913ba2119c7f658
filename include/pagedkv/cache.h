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

/// Lets live sequences grow past `memory`, into a mapped file. The file has no name, so nothing is
/// left behind however the process ends. Only for device "cpu".
struct Spill {
  std::filesystem::path directory{};  ///< Required. Made if need be; caches may share one.
  int64_t size = int64_t{64} << 30;   ///< The most bytes. Disk space is taken as it is needed.
};

/// What a `Cache` is made from.
struct CacheOptions {
  std::vector<Layer> layers{};  ///< In the model's order. Required, unless there are `states`.
  /// Required. Bytes for pages and states, touched only as they are used. On the CPU, keep it below
  /// `memory_limit` of the build info.
  int64_t memory = 0;
  std::vector<State> states{};  ///< The recurrent tensors that each sequence has.
  int64_t page_size = 32;       ///< Tokens in a page. Multiples of 32 are the fastest.
  /// Keeps the keys and snapshots of this many tokens before a sequence's greatest length. Windows
  /// and chunks can go back that far. States can go only to a position that has a snapshot, which
  /// after a hit may be its end alone.
  int64_t rewind = 0;
  /// "cpu"; "cuda:N", which reserves all of `memory` at once; or "external": the caller keeps the
  /// tensors, and pagedkv only the books.
  std::string device = "cpu";
  int64_t threads = 0;  ///< 0 means the pool that all caches share, a thread for each usable CPU.
  std::shared_ptr<Executor> executor{};  ///< The host's threads, in place of `threads`.
  std::optional<Spill> spill{};          ///< Without it, `memory` is a hard limit.
  /// Names the weights and the shard, and must change whenever they do. Records carry it, and are
  /// used only by a cache with the same one.
  std::string model_id{};
  /// Where committed prefixes go in the background, and where `sequence` looks, in this order, for
  /// a longer hit than memory has. They need a `model_id`.
  std::vector<std::shared_ptr<Store>> stores{};
};

/// For `Cache::sequence`, `Cache::match` and `Cache::prefetch`.
struct LookupOptions {
  std::string scope{};  ///< Prefixes are shared only within a scope: a tenant, an adapter.
  std::optional<int64_t> limit{};  ///< The longest hit wanted.
  bool stores = true;              ///< With false it looks in memory only, and so never waits.
};

/// The new tokens of one sequence in a step. Give `count` or `tokens`.
struct Append {
  Sequence* sequence = nullptr;     ///< Required. Like the spans, it is used only during the call.
  int64_t count = 0;                ///< At least 1. Beside `tokens`, 0 or their number.
  std::span<const Token> tokens{};  ///< With ids, the tokens can be reused once committed.
  /// Makes the tokens a tree: each one's parent, an earlier index or -1 for a root.
  std::span<const int64_t> parents{};
  /// Ranges of indexes into the new tokens, in any order, that do not overlap. A token in one sees
  /// up to the range's last token, within its chunk. No hit, rewind point or accepted path ends
  /// inside a range. Give such tokens ids that no causal token has, as an image's are. Not for a
  /// tree that branches, nor for device "external".
  std::span<const Range> bidirectional{};
};

/// For `Cache::step` and `Cache::fits`.
struct StepOptions {
  bool per_token = false;  ///< Reserve a state snapshot for each new token.
  /// On CUDA, where the step's calls enqueue their work. It must last until the step ends. The
  /// cache orders its own pages between streams; the caller's tensors are the caller's to order.
  Stream stream = nullptr;
};

/// `used_bytes`, `cached_bytes` and `free_bytes` add up to a constant.
struct Stats {
  int64_t page_size = 0;      ///< Tokens in a page.
  int64_t used_bytes = 0;     ///< Held by live sequences and open steps; shared pages count once.
  int64_t cached_bytes = 0;   ///< Kept only for reuse.
  int64_t free_bytes = 0;     ///< The rest of the budget.
  int64_t spilled_bytes = 0;  ///< Held like `used_bytes`, but past `memory`. Not part of the sum.
  int64_t lookup_tokens = 0;  ///< Prompt tokens given to `sequence` so far.
  int64_t hit_tokens = 0;     ///< Those of them that were reused.
  int64_t evicted_pages = 0;  ///< Cached pages given up for lack of room.
  int64_t store_errors = 0;   ///< Failed calls to stores, damaged records and dropped writes.
};

/// A paged KV cache for one model. Its memory lasts until its last sequence and step are gone too.
/// Errors: every call throws InvalidArgument on a handle that was moved from, and in a child
/// process on a cache made before the fork; make a new one there.
/// Threads: every call may overlap with any other, but not with moving or destroying the handle.
class PAGEDKV_API Cache {
 public:
  /// Errors: InvalidArgument for a bad option, or a budget too small for one token; IoError if
  /// the spill directory cannot be used.
  explicit Cache(CacheOptions options);
  Cache(Cache&&) noexcept;
  Cache& operator=(Cache&&) noexcept;
  /// Drains. Nothing is written after that.
  ~Cache();

  /// A new sequence, which starts with the longest reusable prefix of `prompt`. The hit never
  /// includes the last token; `length()` tells how far it goes. A hit from the stores shrinks to
  /// what memory can hold, and a store that fails is a counted miss.
  /// Errors: InvalidArgument for a negative `limit`.
  [[nodiscard]] Sequence sequence(std::span<const Token> prompt = {},
                                  const LookupOptions& options = {});

  /// The length of the hit that memory holds now. It pins nothing, counts nothing and asks no
  /// store. Errors: InvalidArgument for a negative `limit`.
  [[nodiscard]] int64_t match(std::span<const Token> prompt,
                              const LookupOptions& options = {}) const;

  /// Starts to bring the hit that the stores have into cached pages, and returns at once. It takes
  /// only memory that no sequence holds, and gives it up to any step that needs it.
  /// Errors: InvalidArgument for a negative `limit`.
  Prefetch prefetch(std::span<const Token> prompt, const LookupOptions& options = {});

  /// The sequence that `Sequence::save` wrote, in its scope. It shares the pages that are resident
  /// and hold the same bytes.
  /// Errors: IoError; BadRecord for a file that is damaged, cut short, foreign, of a newer version
  /// or from another model; OutOfPages; InvalidArgument for device "external".
  [[nodiscard]] Sequence load(const std::filesystem::path& path);

  /// Waits until all that has been committed so far is in the stores, or counted in `store_errors`.
  void flush();

  /// Why `store_errors` last rose, if it ever has.
  [[nodiscard]] std::optional<std::string> last_store_error() const;

  /// Reserves pages for the whole batch, or for none of it.
  /// Errors: OutOfPages; InvalidArgument for an empty batch, or a sequence that is closed, foreign,
  /// named twice or in another open step; IoError if the disk has no room for pages that spill.
  [[nodiscard]] Step step(std::span<const Append> batch, const StepOptions& options = {});

  /// Whether `step` would find its pages now, in `memory` or within the size of `spill`.
  /// Errors: InvalidArgument, as for `step`.
  [[nodiscard]] bool fits(std::span<const Append> batch, const StepOptions& options = {}) const;

  /// Forgets what only the prefix index holds, and gives unused memory and spill space back.
  void drop_cached();

  /// Sizes and counters, all from one moment.
  [[nodiscard]] Stats stats() const;

  /// Page ids lie below this. Errors: InvalidArgument on any device but "external".
  [[nodiscard]] int64_t page_count() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::CacheImpl> impl_;
};

}  // namespace pagedkv
