// TensorRT-LLM's operators that append latent tokens to its pools and load them back.
#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "backend/cuda/operators.h"
#include "base/check.h"
#include "ops/arguments.h"
#include "ops/mla_batch.h"
#include "pagedkv/ops.h"

namespace pagedkv::ops {
namespace {

// The flags of TensorRT-LLM's QuantMode that concern the cache.
constexpr int64_t kInt8Cache = int64_t{1} << 6;
constexpr int64_t kFloat8Cache = int64_t{1} << 7;
constexpr int64_t kFloat4Cache = int64_t{1} << 13;

/// Tokens in one block of the primary (tier 0) or the secondary (tier 1) pool.
struct PoolRun {
  size_t tier = 0;
  RowPlace place;
  int64_t request = 0;
  Stretch tokens;
};

/// The dense side of a call, and how it is stored.
struct Latents {
  std::string_view call;
  TensorView compressed_kv;
  TensorView k_pe;
  int64_t tokens_per_block = 0;
  bool float8 = false;

  [[nodiscard]] int64_t head_size() const { return compressed_kv.shape[1] + k_pe.shape[1]; }
};

Latents check_latents(std::string_view call, const TensorView& compressed_kv,
                      const TensorView& k_pe, Batch& batch, Tokens tokens, int64_t tokens_per_block,
                      int64_t quant_mode) {
  const int64_t rows = batch.rows(tokens, compressed_kv);
  for (const Named& part : {Named{"compressed_kv", compressed_kv}, Named{"k_pe", k_pe}}) {
    const Argument argument{call, part.name};
    check_rank(argument, part.view, 2, "[tokens, size]");
    require(part.view.shape[0] == rows, argument, " has ", part.view.shape[0], " rows, but ",
            batch.is_known() ? "the cumulative lengths give " : "compressed_kv has ", rows);
    check_attention_dtype(argument, part.view);
  }
  check_dtype({call, "k_pe"}, k_pe, compressed_kv.dtype);
  check_at_least({call, "the size of a token"},
                 checked_add(compressed_kv.shape[1], k_pe.shape[1], "the size of a token"), 1);
  check_at_least({call, "tokens_per_block"}, tokens_per_block, 1);
  require(quant_mode >= 0 && (quant_mode & (kInt8Cache | kFloat4Cache)) == 0, call,
          ": quant_mode is ", quant_mode, "; the cache may be plain (0) or FP8 (", kFloat8Cache,
          "), not INT8 or FP4");
  return {call, compressed_kv, k_pe, tokens_per_block, (quant_mode & kFloat8Cache) != 0};
}

/// The two pools of one layer, and the way to its blocks.
template <class Void>
class LayerPools {
 public:
  using View = BasicTensorView<Void>;

  LayerPools(CallContext& context, const Latents& latents, const MlaCache<View>& cache,
             int64_t layer)
      : context_(context),
        latents_(latents),
        offsets_(cache.kv_cache_block_offsets),
        table_(context.indexes("kv_cache_block_offsets", cache.kv_cache_block_offsets, 4,
                               "[pools, sequences, 2, max_blocks]")),
        block_elements_(
            checked_mul(latents.tokens_per_block, latents.head_size(), "a block size")) {
    const std::string_view call = latents.call;
    // Bit 31 has a meaning, so the width of an entry is not free.
    check_dtype({call, "kv_cache_block_offsets"}, cache.kv_cache_block_offsets, DType::kInt32);
    require(table_.size(2) == 2, call, ": kv_cache_block_offsets has shape ",
            shape_of(cache.kv_cache_block_offsets),
            "; pass it as [pools, sequences, 2, max_blocks]");
    find_layer(cache, layer);
    const auto pool = static_cast<size_t>(pool_);
    names_ = {"primary_pools[" + std::to_string(pool) + "]",
              "secondary_pools[" + std::to_string(pool) + "]"};
    tiers_ = {cache.primary_pools[pool], cache.secondary_pools.empty()
                                             ? View(nullptr, DType::kUInt8, {0})
                                             : cache.secondary_pools[pool]};
    for (size_t tier = 0; tier < tiers_.size(); ++tier) check_pool(tier);
  }

  [[nodiscard]] const View& pool(size_t tier) const { return tiers_[tier]; }
  [[nodiscard]] std::string_view name(size_t tier) const { return names_[tier]; }

  /// The rows of `tier` from channel `first` on.
  [[nodiscard]] RowLayout<Void> rows(size_t tier, int64_t first) const {
    const View& view = tiers_[tier];
    const View flat(view.data, view.dtype, {block_elements_});
    return {blocks_[tier] > 0 ? address(flat, first) : nullptr,
            latents_.float8 ? DType::kFloat8E4M3 : latents_.k_pe.dtype,
            block_elements_,
            latents_.head_size(),
            {0, 0, 1}};
  }

  /// Where `tokens` lie, if the host can tell.
  [[nodiscard]] std::vector<PoolRun> locate(const Batch& batch, Tokens tokens) const {
    require(batch.size() <= table_.size(1), latents_.call, ": num_contexts is ", batch.size(),
            ", but kv_cache_block_offsets has ", table_.size(1), " sequences");
    if (!table_.on_host()) return {};
    std::vector<PoolRun> runs;
    for_each_block(
        batch.stretches(tokens), latents_.tokens_per_block,
        [&](int64_t request, Stretch piece) { runs.push_back(locate_block(request, piece)); });
    return runs;
  }

  /// Moves `tokens`, which lie in `runs`. `parts(tier)` gives the tensors to move between.
  template <class Parts>
  void run(const Batch& batch, Tokens tokens, std::span<const PoolRun> runs,
           const Parts& parts) const {
    IndexList table{"kv_cache_block_offsets",
                    nullptr,
                    {batch.size(), table_.size(3)},
                    {offsets_.strides[1], offsets_.strides[3]},
                    true,
                    !table_.on_host()};
    if (element_count(offsets_) > 0) table.data = address(offsets_, pool_);
    for (size_t tier = 0; tier < tiers_.size(); ++tier) {
      // If neither pool has blocks, the primary's turn finds the tokens that have no place.
      const bool alone = blocks_[1 - tier] == 0;
      if (blocks_[tier] == 0 && (tier == 1 || !alone)) continue;
      Move move{parts(tier)};
      for (const PoolRun& run : runs) {
        if (run.tier != tier) continue;
        const RowPlace dense{0, run.tokens.row};
        move.add(tokens == Tokens::kNew ? RowRun{dense, run.place, run.tokens.count}
                                        : RowRun{run.place, dense, run.tokens.count});
      }
      context_.run(std::move(move),
                   PoolRoute{batch.moving(tokens), table, layer_in_pool_, blocks_[tier],
                             latents_.tokens_per_block, tier == 1, alone});
    }
  }

 private:
  void find_layer(const MlaCache<View>& cache, int64_t layer) {
    const std::string_view call = latents_.call;
    const Argument argument{call, "host_kv_cache_pool_mapping"};
    check_device(argument, cache.host_kv_cache_pool_mapping, Device());
    const Indexes mapping(argument, cache.host_kv_cache_pool_mapping, 2, "[layers, 2]");
    check_shape(argument, cache.host_kv_cache_pool_mapping, {mapping.size(), 2}, "[layers, 2]");
    require(layer >= 0 && layer < mapping.size(), call, ": layer_idx is ", layer, ", but ",
            argument.name, " has ", mapping.size(), " layers");
    pool_ = mapping(layer, 0);
    layer_in_pool_ = mapping(layer, 1);
    const int64_t pools = std::ssize(cache.primary_pools);
    require(pool_ >= 0 && pool_ < std::min(pools, table_.size()), argument, "[", layer,
            "] names pool ", pool_, ", but primary_pools has ", pools,
            " and kv_cache_block_offsets has ", table_.size());
    require(layer_in_pool_ >= 0 && layer_in_pool_ <= INT32_MAX, argument, "[", layer,
            "] names layer ", layer_in_pool_, " of its pool, which is out of range");
    require(cache.secondary_pools.empty() || std::ssize(cache.secondary_pools) == pools, call,
            ": secondary_pools has ", cache.secondary_pools.size(),
            " tensors, but primary_pools has ", pools,
            "; pass none, or one for each (it may be empty)");
  }

  void check_pool(size_t tier) {
    const Argument argument{latents_.call, names_[tier]};
    View& view = tiers_[tier];
    check_view(argument, view);
    if (element_count(view) == 0) {
      view.device = context_.device();
      return;
    }
    if (tier == 1 && view.device == Device() && !context_.is_cpu()) {
      view.data = cuda::pinned_address(view, context_.device().index);
      view.device = context_.device();
      require(view.data != nullptr, argument,
              " is in host memory that is not pinned; pin it, or move it to ", view.device);
    }
    check_dense_from(argument, view, 0, "a pool");
    if (latents_.float8) {
      check_float8_storage(argument, view, DType::kFloat8E4M3);
    } else {
      require(view.dtype == latents_.k_pe.dtype, argument, " has dtype ", view.dtype,
              ", but the tokens are ", latents_.k_pe.dtype, "; pass one type, or set FP8 (",
              kFloat8Cache, ") in quant_mode");
    }
    blocks_[tier] = element_count(view) / block_elements_;
  }

  [[nodiscard]] PoolRun locate_block(int64_t request, Stretch tokens) const {
    const std::string_view call = latents_.call;
    const int64_t column = tokens.position / latents_.tokens_per_block;
    require(column < table_.size(3), call, ": position ", tokens.position, " of request ", request,
            " lies in its block ", column, ", but kv_cache_block_offsets has ", table_.size(3),
            " blocks for each");
    const int64_t entry = table_(pool_, request, 0, column);
    const size_t tier = entry < 0 ? 1 : 0;
    const int64_t block = (entry & INT32_MAX) + layer_in_pool_;
    require(block < blocks_[tier], call, ": kv_cache_block_offsets[", pool_, ", ", request, ", 0, ",
            column, "] is ", entry, ", which for this layer is block ", block, " of ", names_[tier],
            ", but that pool ", blocks_[tier] == 0 ? "is missing or " : "", "has ", blocks_[tier],
            " blocks");
    return {tier, {block, tokens.position % latents_.tokens_per_block}, request, tokens};
  }

  const CallContext& context_;
  Latents latents_;
  TensorView offsets_;
  Indexes table_;
  int64_t block_elements_;
  int64_t pool_ = 0;
  int64_t layer_in_pool_ = 0;
  std::array<View, 2> tiers_;
  std::array<std::string, 2> names_;
  std::array<int64_t, 2> blocks_{};
};

/// A part with only the scaling of this direction set. Checks the other's scale if it is given.
template <class View>
MovePart read_scaling(CallContext& context, const Latents& latents, const MlaCache<View>& cache,
                      bool storing) {
  if (!latents.float8) return {};
  const auto read = [&](const char* name, const std::optional<Scale>& scale, bool needed) {
    require(scale || !needed, latents.call, ": ", name, " is missing; an FP8 quant_mode needs it");
    MovePart part{{}, {}, {1, 1, 0}, Scaling::kMultiply};
    if (scale) context.read_scales(name, *scale, part);
    return part;
  };
  MovePart to_store = read("kv_scale_orig_quant", cache.kv_scale_orig_quant, storing);
  MovePart to_load = read("kv_scale_quant_orig", cache.kv_scale_quant_orig, !storing);
  return storing ? to_store : to_load;
}

template <class Void>
RowLayout<Void> dense_rows(const BasicTensorView<Void>& view) {
  return {view.data, view.dtype, 0, view.strides[0], {0, 0, view.strides[1]}};
}

MovePart latent_part(const RowLayout<const void>& from, const RowLayout<void>& to, int64_t width,
                     const MovePart& scaling) {
  return {from, to, {1, 1, width}, scaling.scaling, scaling.scales, scaling.gpu_scales};
}

void check_own_slots(std::string_view call, std::vector<PoolRun> runs) {
  std::ranges::sort(runs, {}, [](const PoolRun& run) {
    return std::tuple(run.tier, run.place.block, run.place.row, run.tokens.row);
  });
  for (size_t i = 1; i < runs.size(); ++i) {
    const PoolRun& a = runs[i - 1];
    const PoolRun& b = runs[i];
    const int64_t gap = b.place.row - a.place.row;
    require(a.tier != b.tier || a.place.block != b.place.block || gap >= a.tokens.count, call,
            ": kv_cache_block_offsets puts position ", b.tokens.position, " of request ", b.request,
            " in the same slot as position ", a.tokens.position + gap, " of request ", a.request,
            "; give each its own block");
  }
}

}  // namespace

void append_paged_kv_cache_for_mla(const TensorView& compressed_kv, const TensorView& k_pe,
                                   int64_t num_contexts, const TensorView& cu_ctx_cached_kv_lens,
                                   const TensorView& cu_seq_lens,
                                   int64_t max_input_uncached_seq_len,
                                   const MlaCache<MutableTensorView>& cache, int64_t layer_idx,
                                   int64_t head_size, int64_t tokens_per_block, int64_t quant_mode,
                                   const Options& options) {
  const std::string_view call = "append_paged_kv_cache_for_mla";
  CallContext context(call, {"compressed_kv", compressed_kv}, options);
  Batch batch(context, "num_contexts", num_contexts, &cu_ctx_cached_kv_lens, &cu_seq_lens);
  batch.limit("max_input_uncached_seq_len", max_input_uncached_seq_len, true);
  const Latents latents =
      check_latents(call, compressed_kv, k_pe, batch, Tokens::kNew, tokens_per_block, quant_mode);
  const int64_t lora = compressed_kv.shape[1];
  require(latents.head_size() == head_size, call, ": head_size is ", head_size,
          ", but compressed_kv and k_pe are ", lora, " + ", k_pe.shape[1], " wide");
  const MovePart scaling = read_scaling(context, latents, cache, true);
  const LayerPools<void> pools(context, latents, cache, layer_idx);
  context.check_data({{pools.name(0), pools.pool(0)}, {pools.name(1), pools.pool(1)}},
                     {{"compressed_kv", compressed_kv}, {"k_pe", k_pe}});
  const std::vector<PoolRun> runs = pools.locate(batch, Tokens::kNew);
  check_own_slots(call, runs);
  pools.run(batch, Tokens::kNew, runs, [&](size_t tier) {
    return std::vector{
        latent_part(dense_rows(compressed_kv), pools.rows(tier, 0), lora, scaling),
        latent_part(dense_rows(k_pe), pools.rows(tier, lora), k_pe.shape[1], scaling)};
  });
}

void load_paged_kv_cache_for_mla(const MutableTensorView& compressed_kv,
                                 const MutableTensorView& k_pe, int64_t num_contexts,
                                 int64_t max_ctx_cached_kv_len,
                                 const TensorView& cu_ctx_cached_kv_lens,
                                 const MlaCache<TensorView>& cache, int64_t layer_idx,
                                 int64_t tokens_per_block, int64_t quant_mode,
                                 const Options& options) {
  const std::string_view call = "load_paged_kv_cache_for_mla";
  CallContext context(call, {"compressed_kv", compressed_kv}, options);
  Batch batch(context, "num_contexts", num_contexts, &cu_ctx_cached_kv_lens, nullptr);
  batch.limit("max_ctx_cached_kv_len", max_ctx_cached_kv_len, false);
  const Latents latents = check_latents(call, compressed_kv, k_pe, batch, Tokens::kCached,
                                        tokens_per_block, quant_mode);
  const MovePart scaling = read_scaling(context, latents, cache, false);
  const LayerPools<const void> pools(context, latents, cache, layer_idx);
  context.check_data({{"compressed_kv", compressed_kv}, {"k_pe", k_pe}},
                     {{pools.name(0), pools.pool(0)}, {pools.name(1), pools.pool(1)}});
  const int64_t lora = compressed_kv.shape[1];
  pools.run(batch, Tokens::kCached, pools.locate(batch, Tokens::kCached), [&](size_t tier) {
    return std::vector{
        latent_part(pools.rows(tier, 0), dense_rows(compressed_kv), lora, scaling),
        latent_part(pools.rows(tier, lora), dense_rows(k_pe), k_pe.shape[1], scaling)};
  });
}

}  // namespace pagedkv::ops
