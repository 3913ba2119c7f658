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

/// For `Step::attend`.
struct AttendOptions {
  std::optional<float> scale{};    ///< Multiplies q.k; 1 / sqrt(head_dim) by default.
  std::optional<float> softcap{};  ///< Scores become softcap * tanh(score / softcap).
  /// [query_heads]: one more logit for each head, unscaled and with no value.
  std::optional<TensorView> sink_logits{};
  /// [tokens, query_heads] of float32: receives the natural log-sum-exp, sink logit included.
  std::optional<MutableTensorView> lse{};
  /// [query_heads]: a score then loses slope * the distance between the positions of its query and
  /// its key. On CUDA such a call does not use the tensor cores.
  std::optional<TensorView> alibi_slopes{};
  /// Makes this call causal, even within the step's `bidirectional` ranges.
  bool ignore_bidirectional = false;
};

/// The new tokens of `sequence` that stay: their indexes in the step, a path from a root.
struct Accept {
  const Sequence* sequence = nullptr;  ///< Required. One of the step's.
  std::span<const int64_t> indexes{};  ///< Empty keeps none.
};

/// What an engine that owns its tensors must do for a step. A page id is valid in every layer.
struct PageTable {
  std::vector<std::array<int64_t, 2>> copies;  ///< Whole pages, {from, to}, to copy first.
  std::vector<int64_t> slots;  ///< For each new token, page id * page_size + its place in the page.
  /// Sequence i attends to the pages `indices[indptr[i]]` up to `indices[indptr[i + 1]]`, with
  /// `last_page_len[i]` tokens in the last. The first may start before a window or chunk.
  std::vector<int32_t> indptr;
  std::vector<int32_t> indices;
  std::vector<int32_t> last_page_len;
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

  /// The position of each new token. In a tree, that is the committed length plus its depth.
  [[nodiscard]] std::vector<int64_t> positions() const;

  /// Stores the new tokens of `layer`. A latent layer takes no `v`, and one that shares is never
  /// written.
  void write(int64_t layer, const TensorView& k, const std::optional<TensorView>& v = {});

  /// Writes `k` and `v` if they are given, then attends into `out`,
  /// [tokens, query_heads, value_dim]: causally, but for the step's `bidirectional` ranges. Without
  /// `k` and `v`, the layer (or the one that it shares) must have been written in this step. `out`
  /// may be `q` itself, but not overlap it otherwise.
  void attend(int64_t layer, const TensorView& q, const std::optional<TensorView>& k,
              const std::optional<TensorView>& v, const MutableTensorView& out,
              const AttendOptions& options = {});

  /// Copies state `index` as it was before the step into `out`, [sequences, ...] of its dtype.
  void state(int64_t index, const MutableTensorView& out) const;

  /// Sets state `index` after the step, [sequences, ...]; or after each token, [tokens, ...], in a
  /// `per_token` step.
  void set_state(int64_t index, const TensorView& values);

  /// Takes the place of `write` and `attend` on device "external".
  /// Errors: InvalidArgument on any other device.
  [[nodiscard]] PageTable page_table() const;

  /// Makes the new tokens part of their sequences. One that `accept` leaves out keeps them all,
  /// unless they branch. Never runs out of pages, and never commits only a part of the batch.
  /// Errors: InvalidArgument for a bad path; CannotRewind for one that ends where no state was set,
  /// or inside a bidirectional range. An unwritten layer or state (InvalidArgument), or a failing
  /// device or executor, aborts too.
  void commit(std::span<const Accept> accept = {});

  /// Leaves every sequence as it was. Does nothing if the step has ended.
  void abort() noexcept;

  /// False once it is committed, aborted or moved from, and in a child process.
  [[nodiscard]] bool is_open() const;

 private:
  friend struct detail::Access;
  explicit Step(std::unique_ptr<detail::StepImpl> impl);
  std::unique_ptr<detail::StepImpl> impl_;
};

}  // namespace pagedkv
