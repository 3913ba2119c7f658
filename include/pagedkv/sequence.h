#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "pagedkv/export.h"
#include "pagedkv/tensor.h"

namespace pagedkv {

namespace detail {
struct Access;
struct SequenceImpl;
}  // namespace detail

/// An opaque token id. Ids are only compared.
using Token = int64_t;

/// The positions from `start` up to, but not including, `stop`.
struct Range {
  int64_t start = 0;  ///< The first position in the range.
  int64_t stop = 0;   ///< The first position after the range.

  bool operator==(const Range&) const = default;
};

/// One history of tokens in a `Cache`. Destroying the handle closes it. It may outlive the cache's
/// handle.
/// Errors: every call but `close` and `is_open` throws InvalidArgument once it is closed or moved.
/// Threads: calls may overlap, but not with moving or destroying the handle. Inside an open step
/// the sequence shows its committed state, can be forked, read and saved, and refuses changes with
/// InvalidArgument. If the handle is destroyed there, it closes when the step ends.
class PAGEDKV_API Sequence {
 public:
  Sequence(Sequence&&) noexcept;
  Sequence& operator=(Sequence&&) noexcept;
  ~Sequence();

  /// Returns the position of the next token. Tokens that a window or `slide` has hidden still
  /// count.
  [[nodiscard]] int64_t length() const;

  /// Returns the ids of the leading tokens that other sequences can reuse.
  [[nodiscard]] std::vector<Token> tokens() const;

  /// Returns a new sequence that shares the first `at` tokens, all by default, and has the same
  /// `slide`. It copies no keys or values and needs no free page.
  /// Errors: InvalidArgument outside [0, length]; CannotRewind unless `rewind_point(at) == at`.
  [[nodiscard]] Sequence fork(std::optional<int64_t> at = {}) const;

  /// Drops the tokens from position `length` on.
  /// Errors: as for `fork`.
  void truncate(int64_t length);

  /// Returns the greatest position up to `at` that `fork` and `truncate` accept. They always accept
  /// 0, and never a position inside a bidirectional range.
  /// Errors: InvalidArgument outside [0, length].
  [[nodiscard]] int64_t rewind_point(int64_t at) const;

  /// Starts a sliding window. From now on a query sees only the first `sinks` tokens and the latest
  /// `window - sinks`, counting its own. A second call may only narrow both parts.
  /// Errors: InvalidArgument unless 0 <= sinks < window, for a wider window than before, and for
  /// device "external".
  void slide(int64_t window, int64_t sinks = 0);

  /// Hides every token outside `ranges`, which may be in any order. Queries from now on see those
  /// ranges and the tokens that come later. What was hidden stays hidden, and positions do not
  /// change.
  /// Errors: InvalidArgument for a range outside [0, length], in a cache with recurrent state, and
  /// for device "external".
  void keep(std::span<const Range> ranges);

  /// Copies a layer's committed keys and values into tensors of shape [tokens, kv_heads, dim], in
  /// float32, float16 or bfloat16. Keys come as they are stored, so after the layer's `rope`. On
  /// CUDA, tensors on the cache's device are filled in order on `stream`, and tensors on the host
  /// before this returns.
  /// Errors: InvalidArgument for a wrong shape or device, or a range that is no longer held, and
  /// for device "external".
  void read(int64_t layer, Range range, const MutableTensorView& keys,
            const MutableTensorView& values, Stream stream = nullptr) const;

  /// Writes the committed state to a file, from which `Cache::load` can continue. Only its owner
  /// can read the file. It replaces `path` atomically, and is on the disk when this returns.
  /// Errors: IoError; InvalidArgument for device "external".
  void save(const std::filesystem::path& path) const;

  /// Releases the sequence's pages. Those with token ids stay cached for reuse. Closing twice is
  /// fine.
  /// Errors: InvalidArgument inside an open step.
  void close();

  /// Returns false once the sequence is closed or moved from, and in a forked child process.
  [[nodiscard]] bool is_open() const;

 private:
  friend struct detail::Access;
  explicit Sequence(std::shared_ptr<detail::SequenceImpl> impl);
  std::shared_ptr<detail::SequenceImpl> impl_;
};

}  // namespace pagedkv
