#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "pagedkv/export.h"
#include "pagedkv/sequence.h"
#include "pagedkv/tensor.h"

namespace pagedkv {

namespace detail {
struct StepImpl;
}  // namespace detail

/// The options of `Step::attend`.
struct AttendOptions {
  /// Multiplies each dot product of a query and a key. The default is 1 / sqrt(head_dim).
  std::optional<float> scale{};
  /// Turns each score into softcap * tanh(score / softcap). By default there is no cap.
  std::optional<float> softcap{};
  /// Gives each head one more logit in its softmax, unscaled and with no value. It is
  /// [query_heads].
  std::optional<TensorView> sink_logits{};
  /// Receives the natural log-sum-exp of the scores and the sink logit. It is [tokens, query_heads]
  /// of float32.
  std::optional<MutableTensorView> lse{};
  /// Subtracts from each score its head's slope times the distance between the positions of the
  /// query and the key. It is [query_heads]. On CUDA such a call does not use the tensor cores.
  std::optional<TensorView> alibi_slopes{};
  /// Makes this call causal, even within the step's `bidirectional` ranges.
  bool ignore_bidirectional = false;
};

/// Tells `Step::commit` which new tokens of one sequence to keep.
struct Accept {
  const Sequence* sequence = nullptr;  ///< Required. One of the step's sequences.
  /// The indexes of its new tokens that stay, as a path from a root. Empty keeps none.
  std::span<const int64_t> indexes{};
};

/// Tells an engine that owns its tensors where a step's tokens are. A page id is valid in every
/// layer.
struct PageTable {
  /// The pairs {from, to} of whole pages to copy before anything is written.
  std::vector<std::array<int64_t, 2>> copies;
  /// Where to write each new token: page id * page_size + its offset in the page.
  std::vector<int64_t> slots;
  /// Sequence i attends to the pages `indices[indptr[i]]` up to `indices[indptr[i + 1]]`.
  std::vector<int32_t> indptr;
  /// The page ids of each sequence in turn. A first page may start before a window or chunk does.
  std::vector<int32_t> indices;
  std::vector<int32_t> last_page_len;  ///< The number of tokens in each sequence's last page.
};

/// One forward pass over a batch, as a transaction. Its pages are reserved; nothing shows until
/// `commit`. Destroying an open step aborts it.
///
/// Tensors hold the new tokens of the batch's sequences in order, as [tokens, heads, dim], in
/// float32, float16 or bfloat16, with any strides, on the cache's device. On the CPU they are used
/// only during the call; on CUDA, until the step's stream has done the call's work.
/// Errors: InvalidArgument for an index out of range; for a tensor of the wrong shape, type or
/// device; and for an output that overlaps itself. It leaves the step open, unless the call says
/// otherwise. Every call but `abort` and `is_open` throws it once the step has ended.
/// Threads: calls on one step take turns; different steps run at once.
class PAGEDKV_API Step {
 public:
  Step(Step&&) noexcept;
  Step& operator=(Step&&) noexcept;
  ~Step();

  /// Returns the position of each new token. In a tree, that is the sequence's committed length
  /// plus the token's depth.
  [[nodiscard]] std::vector<int64_t> positions() const;

  /// Stores the new keys and values of `layer` without attending. A latent layer takes no `v`. A
  /// layer that shares another's pages is never written.
  void write(int64_t layer, const TensorView& k, const std::optional<TensorView>& v = {});

  /// Writes `k` and `v` if they are given, then computes attention into `out`,
  /// [tokens, query_heads, value_dim]. It is causal, except within the step's `bidirectional`
  /// ranges. Without `k` and `v`, the layer (or the one that it shares) must have been written in
  /// this step. `out` may be `q` itself, but must not overlap it otherwise.
  void attend(int64_t layer, const TensorView& q, const std::optional<TensorView>& k,
              const std::optional<TensorView>& v, const MutableTensorView& out,
              const AttendOptions& options = {});

  /// Copies state `index` as it was before the step into `out`, [sequences, ...] of its dtype.
  void state(int64_t index, const MutableTensorView& out) const;

  /// Sets what state `index` will be after the step, from `values` of shape [sequences, ...]. In a
  /// `per_token` step, `values` is [tokens, ...]: the state after each token.
  void set_state(int64_t index, const TensorView& values);

  /// For device "external", returns the pages to copy, write and read. It takes the place of
  /// `write` and `attend` there.
  /// Errors: InvalidArgument on any other device.
  [[nodiscard]] PageTable page_table() const;

  /// Ends the step, and makes the new tokens part of their sequences. A sequence that `accept` does
  /// not name keeps all of its new tokens, so a tree that branches must be named. It never runs out
  /// of pages, and never commits only a part of the batch.
  /// Errors: InvalidArgument for a bad path; CannotRewind for one that ends where no state was set,
  /// or inside a bidirectional range. An unwritten layer or state (InvalidArgument), or a failing
  /// device or executor, also aborts the step.
  void commit(std::span<const Accept> accept = {});

  /// Ends the step, and leaves every sequence as it was. It does nothing if the step has ended.
  void abort() noexcept;

  /// Returns false once the step is committed, aborted or moved from, and in a forked child
  /// process.
  [[nodiscard]] bool is_open() const;

 private:
  friend struct detail::Access;
  explicit Step(std::unique_ptr<detail::StepImpl> impl);
  std::unique_ptr<detail::StepImpl> impl_;
};

}  // namespace pagedkv
