// vLLM's operators that address a cache slot by slot.
#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "base/check.h"
#include "ops/arguments.h"
#include "ops/call_context.h"
#include "pagedkv/ops.h"

namespace pagedkv::ops {
namespace {

enum class Layout : uint8_t { kFlash, kSplitKey, kSplitValue };

/// The arguments for keys, or those for values.
struct Half {
  Argument tokens;
  Argument cache;
  const char* scale;
  Layout layout;
};

Half keys(std::string_view call, Layout layout) {
  return {{call, "key"}, {call, "key_cache"}, "k_scale", layout};
}

Half values(std::string_view call, Layout layout) {
  return {{call, "value"}, {call, "value_cache"}, "v_scale", layout};
}

template <class Void>
struct PagedRows {
  RowLayout<Void> layout;
  RowAxes shape;
  int64_t blocks;
  int64_t block_size;
};

template <class Void>
PagedRows<Void> paged_rows(const Half& half, const BasicTensorView<Void>& cache) {
  const auto& n = cache.shape;
  const auto& s = cache.strides;
  PagedRows<Void> rows{};
  if (half.layout == Layout::kFlash) {
    check_rank(half.cache, cache, 4, "[blocks, block_size, heads, dim]");
    rows = {{cache.data, cache.dtype, s[0], s[1], {s[2], 0, s[3]}}, {n[2], 1, n[3]}, n[0], n[1]};
  } else if (half.layout == Layout::kSplitKey) {
    check_rank(half.cache, cache, 5, "[blocks, heads, dim / x, block_size, x]");
    rows = {
        {cache.data, cache.dtype, s[0], s[3], {s[1], s[2], s[4]}}, {n[1], n[2], n[4]}, n[0], n[3]};
  } else {
    check_rank(half.cache, cache, 4, "[blocks, heads, dim, block_size]");
    rows = {{cache.data, cache.dtype, s[0], s[3], {s[1], 0, s[2]}}, {n[1], 1, n[2]}, n[0], n[3]};
  }
  check_dense_from(half.cache, cache, cache.rank - 1, "the last dimension");
  return rows;
}

void check_token_rows(Argument name, const TensorView& tokens, int64_t slots) {
  check_row_for_each_slot(name, tokens, slots);
  check_dense_from(name, tokens, 1, "each token");
}

template <class Void>
RowLayout<Void> token_rows(const Half& half, const BasicTensorView<Void>& tokens,
                           const RowAxes& shape, int64_t slots) {
  check_rank(half.tokens, tokens, 3, "[tokens, heads, dim]");
  const int64_t dim = tokens.shape[2];
  if (half.layout == Layout::kSplitKey && shape[2] > 0) {
    require(dim % shape[2] == 0, half.tokens, " has dim ", dim,
            ", not a multiple of x = ", shape[2], ", the last size of ", half.cache.name);
  }
  require(tokens.shape[1] == shape[0] && dim == checked_mul(shape[1], shape[2], "a head size"),
          half.tokens, " has shape ", shape_of(tokens), ", but ", half.cache.name, " holds ",
          shape[0], " heads of dim ", shape[1] * shape[2]);
  check_token_rows(half.tokens, tokens, slots);
  return {tokens.data, tokens.dtype, 0, tokens.strides[0], {dim, shape[2], 1}};
}

void check_types(Argument name, const TensorView& tokens, Argument cache_name,
                 const TensorView& cache, std::optional<DType> float8) {
  if (float8) {
    check_attention_dtype(name, tokens);
    check_float8_storage(cache_name, cache, *float8);
  } else {
    require(tokens.dtype == cache.dtype, name, " has dtype ", tokens.dtype, ", but ",
            cache_name.name, " has ", cache.dtype,
            "; pass one type, or name the FP8 format in kv_cache_dtype");
  }
}

template <class Void>
void check_same_slots(std::string_view call, const PagedRows<Void>& key,
                      const PagedRows<Void>& value) {
  require(key.blocks == value.blocks && key.block_size == value.block_size &&
              key.shape[0] == value.shape[0],
          call, ": key_cache has ", key.blocks, " blocks of ", key.block_size, " tokens and ",
          key.shape[0], " heads, but value_cache has ", value.blocks, " of ", value.block_size,
          " and ", value.shape[0], "; they must agree");
}

RowPlace place_of(int64_t slot, int64_t block_size) {
  return {slot / block_size, slot % block_size};
}

void add_stores(std::span<const int64_t> slots, int64_t block_size, Move& move) {
  move.runs.reserve(slots.size());
  for (int64_t token = 0; const int64_t slot : slots) {
    if (slot >= 0) move.add({{0, token}, place_of(slot, block_size), 1});
    ++token;
  }
}

struct Scatter {
  std::string_view call;
  Layout key_layout;
  Layout value_layout;
};

void scatter(const Scatter& how, const TensorView& key, const TensorView& value,
             const MutableTensorView& key_cache, const MutableTensorView& value_cache,
             const TensorView& slot_mapping, std::string_view kv_cache_dtype, const Scale& k_scale,
             const Scale& v_scale, const Options& options) {
  const std::string_view call = how.call;
  const Half k = keys(call, how.key_layout);
  const Half v = values(call, how.value_layout);
  CallContext context(call, {"key_cache", key_cache}, options);
  const auto float8 = float8_named(call, kv_cache_dtype);
  const auto k_rows = paged_rows(k, key_cache);
  const auto v_rows = paged_rows(v, value_cache);
  const Indexes mapping = context.indexes("slot_mapping", slot_mapping, 1, "[tokens]");
  check_same_slots(call, k_rows, v_rows);
  const SlotRoute route{mapping.list(), k_rows.blocks, k_rows.block_size, true};
  const std::vector<int64_t> slots = read_slots(call, route);

  const auto part = [&](const Half& half, const TensorView& tokens, const TensorView& cache,
                        const PagedRows<void>& rows, const Scale& scale) {
    MovePart made{token_rows(half, tokens, rows.shape, mapping.size()), rows.layout, rows.shape};
    check_types(half.tokens, tokens, half.cache, cache, float8);
    if (float8) {
      made.to.dtype = *float8;
      made.scaling = Scaling::kDivide;
      context.read_scales(half.scale, scale, made);
    }
    return made;
  };
  Move move{
      {part(k, key, key_cache, k_rows, k_scale), part(v, value, value_cache, v_rows, v_scale)}};
  context.check_data({{"key_cache", key_cache}, {"value_cache", value_cache}},
                     {{"key", key}, {"value", value}});

  if (context.is_cpu()) {
    add_stores(slots, route.block_size, move);
    if (how.key_layout != Layout::kFlash) {
      // The tokens of an x-split block share cache lines, so they should be written together.
      std::ranges::sort(move.runs, {}, [](const RowRun& run) { return run.to.block; });
    }
  }
  context.run(std::move(move), route);
}

}  // namespace

void reshape_and_cache(const TensorView& key, const TensorView& value,
                       const MutableTensorView& key_cache, const MutableTensorView& value_cache,
                       const TensorView& slot_mapping, std::string_view kv_cache_dtype,
                       const Scale& k_scale, const Scale& v_scale, const Options& options) {
  scatter({"reshape_and_cache", Layout::kSplitKey, Layout::kSplitValue}, key, value, key_cache,
          value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale, options);
}

void reshape_and_cache_flash(const TensorView& key, const TensorView& value,
                             const MutableTensorView& key_cache,
                             const MutableTensorView& value_cache, const TensorView& slot_mapping,
                             std::string_view kv_cache_dtype, const Scale& k_scale,
                             const Scale& v_scale, const Options& options) {
  scatter({"reshape_and_cache_flash", Layout::kFlash, Layout::kFlash}, key, value, key_cache,
          value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale, options);
}

void concat_and_cache_mla(const TensorView& kv_c, const TensorView& k_pe,
                          const MutableTensorView& kv_cache, const TensorView& slot_mapping,
                          std::string_view kv_cache_dtype, const Scale& scale,
                          const Options& options) {
  const std::string_view call = "concat_and_cache_mla";
  const Argument cache{call, "kv_cache"};
  CallContext context(call, {cache.name, kv_cache}, options);
  const auto float8 = float8_named(call, kv_cache_dtype);
  check_rank({call, "kv_c"}, kv_c, 2, "[tokens, lora]");
  check_rank({call, "k_pe"}, k_pe, 2, "[tokens, rope]");
  check_rank(cache, kv_cache, 3, "[blocks, block_size, lora + rope]");
  const auto& n = kv_cache.shape;
  const auto& s = kv_cache.strides;
  require(n[2] - kv_c.shape[1] == k_pe.shape[1], cache, " holds tokens of size ", n[2],
          ", but kv_c has ", kv_c.shape[1], " and k_pe ", k_pe.shape[1],
          "; they must add up to that");
  check_dense_from(cache, kv_cache, 2, "the last dimension");
  const Indexes mapping = context.indexes("slot_mapping", slot_mapping, 1, "[tokens]");
  const SlotRoute route{mapping.list(), n[0], n[1], true};
  const std::vector<int64_t> slots = read_slots(call, route);

  const auto part = [&](Argument name, const TensorView& tokens, int64_t column) {
    check_token_rows(name, tokens, mapping.size());
    check_types(name, tokens, cache, kv_cache, float8);
    // An empty cache may have no data to point into.
    void* first = element_count(kv_cache) > 0 ? address(kv_cache, 0, 0, column) : nullptr;
    MovePart made{{tokens.data, tokens.dtype, 0, tokens.strides[0], {0, 0, 1}},
                  {first, float8.value_or(kv_cache.dtype), s[0], s[1], {0, 0, 1}},
                  {1, 1, tokens.shape[1]}};
    if (float8) {
      made.scaling = Scaling::kDivide;
      context.read_scales("scale", scale, made);
    }
    return made;
  };
  Move move{{part({call, "kv_c"}, kv_c, 0), part({call, "k_pe"}, k_pe, kv_c.shape[1])}};
  context.check_data({{cache.name, kv_cache}}, {{"kv_c", kv_c}, {"k_pe", k_pe}});

  if (context.is_cpu()) add_stores(slots, route.block_size, move);
  context.run(std::move(move), route);
}

void reconstruct_from_cache(const TensorView& key_cache, const TensorView& value_cache,
                            const TensorView& slot_mapping, const MutableTensorView& key,
                            const MutableTensorView& value, std::string_view kv_cache_dtype,
                            const Scale& k_scale, const Scale& v_scale, const Options& options) {
  const std::string_view call = "reconstruct_from_cache";
  const Half k = keys(call, Layout::kSplitKey);
  const Half v = values(call, Layout::kSplitValue);
  CallContext context(call, {"key_cache", key_cache}, options);
  const auto float8 = float8_named(call, kv_cache_dtype);
  const auto k_rows = paged_rows(k, key_cache);
  const auto v_rows = paged_rows(v, value_cache);
  const Indexes mapping = context.indexes("slot_mapping", slot_mapping, 1, "[tokens]");
  check_same_slots(call, k_rows, v_rows);
  const SlotRoute route{mapping.list(), k_rows.blocks, k_rows.block_size, false};
  const std::vector<int64_t> slots = read_slots(call, route);

  const auto part = [&](const Half& half, const MutableTensorView& tokens, const TensorView& cache,
                        const PagedRows<const void>& rows, const Scale& scale) {
    MovePart made{rows.layout, token_rows(half, tokens, rows.shape, mapping.size()), rows.shape};
    check_types(half.tokens, tokens, half.cache, cache, float8);
    if (float8) {
      made.from.dtype = *float8;
      made.scaling = Scaling::kMultiply;
      context.read_scales(half.scale, scale, made);
    }
    return made;
  };
  Move move{
      {part(k, key, key_cache, k_rows, k_scale), part(v, value, value_cache, v_rows, v_scale)}};
  context.check_data({{"key", key}, {"value", value}},
                     {{"key_cache", key_cache}, {"value_cache", value_cache}});

  if (context.is_cpu()) {
    move.runs.reserve(slots.size());
    for (int64_t token = 0; const int64_t slot : slots) {
      const RowPlace from =
          slot < 0 ? RowPlace{kZeroBlock, token} : place_of(slot, k_rows.block_size);
      move.add({from, {0, token}, 1});
      ++token;
    }
    std::ranges::sort(move.runs, {}, [](const RowRun& run) { return run.from.block; });
  }
  context.run(std::move(move), route);
}

}  // namespace pagedkv::ops
