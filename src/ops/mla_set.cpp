// TensorRT-LLM's operators that lay out up-projected keys and values for a paged kernel.
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "base/check.h"
#include "ops/arguments.h"
#include "ops/mla_batch.h"
#include "pagedkv/ops.h"

namespace pagedkv::ops {
namespace {

struct Sizes {
  int64_t max_length;
  int64_t heads;
  int64_t kv_dim;
  int64_t rope_dim;
  int64_t block_size;
};

/// The caller's buffer, as [requests, 2, blocks, heads, block_size, kv_dim + rope_dim].
class Scratch {
 public:
  Scratch(const CallContext& context, const MutableTensorView& output, Batch& batch,
          const Sizes& sizes)
      : context_(context), batch_(batch), output_(output), sizes_(sizes) {
    const std::string_view call = context.call();
    batch.limit("max_input_seq_len", sizes.max_length, false);
    check_at_least({call, "num_heads"}, sizes.heads, 1);
    check_at_least({call, "kv_dim"}, sizes.kv_dim, 1);
    check_at_least({call, "rope_dim"}, sizes.rope_dim, 0);
    check_at_least({call, "kv_cache_tokens_per_block"}, sizes.block_size, 1);
    const Argument argument{call, "output"};
    check_view(argument, output);
    check_attention_dtype(argument, output);
    check_dense_from(argument, output, 0, "it");
    blocks_ = ceil_div(sizes.max_length, sizes.block_size);
    const std::vector<int64_t> shape{
        batch.size(),     2,
        blocks_,          sizes.heads,
        sizes.block_size, checked_add(sizes.kv_dim, sizes.rope_dim, "the size of a key")};
    planes_ = MutableTensorView(output.data, output.dtype, shape);
    require(element_count(output) >= element_count(planes_), argument, " has ",
            element_count(output), " elements, but needs ", element_count(planes_), " to hold ",
            Shape{shape});
  }

  /// Checks the tensors of `tokens`, and gives the move that lays them out.
  [[nodiscard]] Move place(Tokens tokens, Named k, Named v, Named k_pe) const {
    const std::string_view call = context_.call();
    const int64_t rows = batch_.rows(tokens, k.view);
    for (const Named& part : {k, v}) {
      check_shape({call, part.name}, part.view, {rows, sizes_.heads, sizes_.kv_dim},
                  "[tokens, num_heads, kv_dim]");
    }
    check_shape({call, k_pe.name}, k_pe.view, {rows, sizes_.rope_dim}, "[tokens, rope_dim]");
    for (const Named& part : {k, v, k_pe}) check_dtype({call, part.name}, part.view, output_.dtype);
    context_.check_data({{"output", output_}}, {k, v, k_pe});
    if (rows == 0 || blocks_ == 0 || batch_.size() == 0) return {};

    const auto per_head = [](const TensorView& view) {
      const auto& s = view.strides;
      return RowLayout<const void>{view.data, view.dtype, 0, s[0], {s[1], 0, s[2]}};
    };
    const TensorView& rope = k_pe.view;
    const RowLayout<const void> repeated{
        rope.data, rope.dtype, 0, rope.strides[0], {0, 0, rope.strides[1]}};
    Move move{{{per_head(k.view), plane(0, 0), {sizes_.heads, 1, sizes_.kv_dim}},
               {repeated, plane(0, sizes_.kv_dim), {sizes_.heads, 1, sizes_.rope_dim}},
               {per_head(v.view), plane(1, 0), {sizes_.heads, 1, sizes_.kv_dim}}}};
    if (!context_.is_cpu()) return move;
    const int64_t size = sizes_.block_size;
    for_each_block(batch_.stretches(tokens), size, [&](int64_t request, Stretch piece) {
      const int64_t block = request * 2 * blocks_ + piece.position / size;
      move.add({{0, piece.row}, {block, piece.position % size}, piece.count});
    });
    return move;
  }

  void run(Tokens tokens, Move move) const {
    context_.run(std::move(move),
                 PlaneRoute{batch_.moving(tokens), 2 * blocks_, sizes_.block_size});
  }

 private:
  /// Keys (0) or values (1), from channel `first` on.
  [[nodiscard]] RowLayout<void> plane(int64_t index, int64_t first) const {
    const auto& s = planes_.strides;
    return {address(planes_, 0, index, 0, 0, 0, first), planes_.dtype, s[2], s[4], {s[3], 0, 1}};
  }

  const CallContext& context_;
  Batch& batch_;
  MutableTensorView output_;
  Sizes sizes_;
  int64_t blocks_ = 0;
  MutableTensorView planes_;
};

}  // namespace

void set_paged_kv_cache_for_mla(const MutableTensorView& output, const TensorView& k,
                                const TensorView& v, const TensorView& k_pe, int64_t num_requests,
                                const TensorView& cu_seq_lens, int64_t max_input_seq_len,
                                int64_t num_heads, int64_t kv_dim, int64_t rope_dim,
                                int64_t kv_cache_tokens_per_block, const Options& options) {
  CallContext context("set_paged_kv_cache_for_mla", {"output", output}, options);
  Batch batch(context, "num_requests", num_requests, nullptr, &cu_seq_lens);
  const Scratch scratch(
      context, output, batch,
      {max_input_seq_len, num_heads, kv_dim, rope_dim, kv_cache_tokens_per_block});
  scratch.run(Tokens::kNew, scratch.place(Tokens::kNew, {"k", k}, {"v", v}, {"k_pe", k_pe}));
}

void set_paged_kv_cache_v2_for_mla(const MutableTensorView& output, const TensorView& cached_k,
                                   const TensorView& cached_v, const TensorView& cached_k_pe,
                                   const TensorView& new_k, const TensorView& new_v,
                                   const TensorView& new_k_pe, int64_t num_requests,
                                   const TensorView& cu_ctx_cached_kv_lens,
                                   const TensorView& cu_seq_lens, int64_t max_input_seq_len,
                                   int64_t num_heads, int64_t kv_dim, int64_t rope_dim,
                                   int64_t kv_cache_tokens_per_block, const Options& options) {
  CallContext context("set_paged_kv_cache_v2_for_mla", {"output", output}, options);
  Batch batch(context, "num_requests", num_requests, &cu_ctx_cached_kv_lens, &cu_seq_lens);
  const Scratch scratch(
      context, output, batch,
      {max_input_seq_len, num_heads, kv_dim, rope_dim, kv_cache_tokens_per_block});
  Move cached = scratch.place(Tokens::kCached, {"cached_k", cached_k}, {"cached_v", cached_v},
                              {"cached_k_pe", cached_k_pe});
  Move fresh =
      scratch.place(Tokens::kNew, {"new_k", new_k}, {"new_v", new_v}, {"new_k_pe", new_k_pe});
  scratch.run(Tokens::kCached, std::move(cached));
  scratch.run(Tokens::kNew, std::move(fresh));
}

}  // namespace pagedkv::ops
