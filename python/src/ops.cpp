// The core of pagedkv.ops, which pagedkv/ops.py wraps.
#include "pagedkv/ops.h"

#include <array>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "bindings.h"
#include "operator_call.h"
#include "tensor.h"

namespace pagedkv::python {
namespace {

void scatter(const Threads& threads, bool flash, Any key, Any value, Any key_cache, Any value_cache,
             Any slot_mapping, Any kv_cache_dtype, Any k_scale, Any v_scale) {
  Call call(flash ? "reshape_and_cache_flash" : "reshape_and_cache", threads);
  call.run(flash ? ops::reshape_and_cache_flash : ops::reshape_and_cache, call.in(key, "key"),
           call.in(value, "value"), call.out(key_cache, "key_cache"),
           call.out(value_cache, "value_cache"), call.indexes(slot_mapping, "slot_mapping"),
           call.text(kv_cache_dtype, "kv_cache_dtype"), call.scale_or_one(k_scale, "k_scale"),
           call.scale_or_one(v_scale, "v_scale"));
}

void concat_mla(const Threads& threads, Any kv_c, Any k_pe, Any kv_cache, Any slot_mapping,
                Any kv_cache_dtype, Any scale) {
  Call call("concat_and_cache_mla", threads);
  call.run(ops::concat_and_cache_mla, call.in(kv_c, "kv_c"), call.in(k_pe, "k_pe"),
           call.out(kv_cache, "kv_cache"), call.indexes(slot_mapping, "slot_mapping"),
           call.text(kv_cache_dtype, "kv_cache_dtype"), call.scale_or_one(scale, "scale"));
}

nb::tuple reconstruct(const Threads& threads, Any key_cache, Any value_cache, Any slot_mapping,
                      Any kv_cache_dtype, Any k_scale, Any v_scale, Any out_dtype) {
  Call call("reconstruct_from_cache", threads);
  const TensorView keys = call.in(key_cache, "key_cache");
  const TensorView values = call.in(value_cache, "value_cache");
  const TensorView slots = call.indexes(slot_mapping, "slot_mapping");
  const std::string format = call.text(kv_cache_dtype, "kv_cache_dtype");
  // Tensors of another rank get empty results, and then the operator's own error.
  const int64_t tokens = keys.rank == 5 && values.rank == 4 && slots.rank == 1 ? slots.shape[0] : 0;
  const auto result = [&](const TensorView& cache, int64_t dim) {
    const DType natural = format == "auto" ? cache.dtype : DType::kFloat32;
    const DType dtype = out_dtype.is_none() ? natural : call.out_dtype(out_dtype);
    return call.result(cache.device, dtype, std::array{tokens, cache.shape[1], dim});
  };
  const Tensor key = result(keys, keys.shape[2] * keys.shape[4]);
  const Tensor value = result(values, values.shape[2]);
  call.run(ops::reconstruct_from_cache, keys, values, slots, key.mutable_view(),
           value.mutable_view(), format, call.scale_or_one(k_scale, "k_scale"),
           call.scale_or_one(v_scale, "v_scale"));
  return nb::make_tuple(key.object(), value.object());
}

constexpr auto kCopyBlocks = [](const auto&... arguments) { ops::copy_blocks(arguments...); };

void copy_blocks(const Threads& threads, Any key_caches, Any value_caches, Any block_mapping) {
  Call call("copy_blocks", threads);
  std::vector<MutableTensorView> keys;
  std::vector<MutableTensorView> values;
  call.run(kCopyBlocks, call.list(key_caches, "key_caches", keys),
           call.list(value_caches, "value_caches", values),
           call.indexes(block_mapping, "block_mapping"));
}

void copy_listed_blocks(const Threads& threads, Any caches, Any block_mapping) {
  Call call("copy_blocks", threads);
  std::vector<MutableTensorView> views;
  call.run(kCopyBlocks, call.list(caches, "caches", views),
           call.indexes(block_mapping, "block_mapping"));
}

constexpr auto kSwapBlocks = [](const auto&... arguments) { ops::swap_blocks(arguments...); };

void swap_blocks(const Threads& threads, Any src, Any dst, Any block_size_in_bytes,
                 Any block_mapping) {
  Call call("swap_blocks", threads);
  const TensorView from = call.in(src, "src");
  const MutableTensorView to = call.out(dst, "dst");
  const TensorView pairs = call.indexes(block_mapping, "block_mapping");
  if (block_size_in_bytes.is_none()) {
    call.run(kSwapBlocks, from, to, pairs);
  } else {
    call.run(kSwapBlocks, from, to, call.integer(block_size_in_bytes, "block_size_in_bytes"),
             pairs);
  }
}

void gather(const Threads& threads, Any key_cache, Any value_cache, Any block_tables, Any seq_lens,
            Any key, Any value, Any seq_offset, Any is_seq_lens_cumsum, Any cache_mode) {
  Call call("gather_pa_kv_cache", threads);
  std::optional<TensorView> offsets;
  if (!seq_offset.is_none()) offsets = call.indexes(seq_offset, "seq_offset");
  call.run(ops::gather_pa_kv_cache, call.in(key_cache, "key_cache"),
           call.in(value_cache, "value_cache"), call.indexes(block_tables, "block_tables"),
           call.indexes(seq_lens, "seq_lens"), call.out(key, "key"), call.out(value, "value"),
           offsets, call.flag(is_seq_lens_cumsum, "is_seq_lens_cumsum"),
           call.text(cache_mode, "cache_mode"));
}

nb::object empty_like(Any output, const char* name) {
  CallStream stream;
  const Tensor given = Tensor::input(output, {"gather_pa_kv_cache", name}, stream);
  return new_result(given.place(), given.dtype(), given.shape(), stream).object();
}

/// An `MlaCache` from a tuple of its six fields, and the lists that it points to.
template <class View>
struct Pools {
  Pools(Call& call, const nb::tuple& fields)
      : cache{call.in(fields[0], "kv_cache_block_offsets"),
              call.list(fields[1], "primary_pools", primary),
              call.list(fields[2], "secondary_pools", secondary, true),
              call.indexes(fields[3], "host_kv_cache_pool_mapping"),
              call.scale(fields[4], "kv_scale_orig_quant"),
              call.scale(fields[5], "kv_scale_quant_orig")} {}

  std::vector<View> primary;
  std::vector<View> secondary;
  ops::MlaCache<View> cache;
};

void append_mla(const Threads& threads, Any compressed_kv, Any k_pe, Any num_contexts,
                Any cached_lens, Any seq_lens, Any max_len, const nb::tuple& cache, Any layer_idx,
                Any head_size, Any tokens_per_block, Any quant_mode) {
  Call call("append_paged_kv_cache_for_mla", threads);
  const Pools<MutableTensorView> pools(call, cache);
  call.run(
      ops::append_paged_kv_cache_for_mla, call.in(compressed_kv, "compressed_kv"),
      call.in(k_pe, "k_pe"), call.integer(num_contexts, "num_contexts"),
      call.indexes(cached_lens, "cu_ctx_cached_kv_lens"), call.indexes(seq_lens, "cu_seq_lens"),
      call.integer(max_len, "max_input_uncached_seq_len"), pools.cache,
      call.integer(layer_idx, "layer_idx"), call.integer(head_size, "head_size"),
      call.integer(tokens_per_block, "tokens_per_block"), call.integer(quant_mode, "quant_mode"));
}

/// One entry of a row of integers. If that is on a GPU, this waits for it.
template <class Integer>
Integer entry(Call& call, const TensorView& row, int64_t index) {
  if (row.device == Device()) return static_cast<const Integer*>(row.data)[index * row.strides[0]];
  Integer value = 0;
  const std::array<int64_t, 2> pair{index, 0};
  call.run([&](const ops::Options& options) {
    ops::swap_blocks(
        TensorView(row.data, row.dtype, {row.shape[0], 1}, {row.strides[0], 1}).on(row.device),
        MutableTensorView(&value, row.dtype, {1, 1}),
        TensorView(pair.data(), DType::kInt64, {1, 2}), options);
    ops::synchronize(row.device, options.stream);
  });
  return value;
}

/// The number of rows that a load returns, or 0 for lengths that the operator will refuse.
int64_t rows_to_load(Call& call, const TensorView& sums, int64_t requests, int64_t longest) {
  if (sums.rank != 1 || sums.data == nullptr || requests <= 0 || requests >= sums.shape[0])
    return 0;
  int64_t rows = 0;
  if (sums.dtype == DType::kInt32) rows = entry<int32_t>(call, sums, requests);
  if (sums.dtype == DType::kInt64) rows = entry<int64_t>(call, sums, requests);
  return rows > 0 && rows / requests <= longest ? rows : 0;
}

nb::tuple load_mla(const Threads& threads, Any out_dtype, Any num_contexts, Any max_len,
                   Any cached_lens, const nb::tuple& cache, Any layer_idx, Any lora_size,
                   Any rope_size, Any tokens_per_block, Any quant_mode) {
  Call call("load_paged_kv_cache_for_mla", threads);
  const Pools<TensorView> pools(call, cache);
  const int64_t requests = call.integer(num_contexts, "num_contexts");
  const int64_t longest = call.integer(max_len, "max_ctx_cached_kv_len");
  const TensorView sums = call.indexes(cached_lens, "cu_ctx_cached_kv_lens");
  const int64_t rows = rows_to_load(call, sums, requests, longest);
  const DType dtype = call.out_dtype(out_dtype);
  const Device device = pools.primary.empty() ? Device() : pools.primary.front().device;
  const Tensor latent =
      call.result(device, dtype, std::array{rows, call.size(lora_size, "lora_size")});
  const Tensor rope =
      call.result(device, dtype, std::array{rows, call.size(rope_size, "rope_size")});
  call.run(ops::load_paged_kv_cache_for_mla, latent.mutable_view(), rope.mutable_view(), requests,
           longest, sums, pools.cache, call.integer(layer_idx, "layer_idx"),
           call.integer(tokens_per_block, "tokens_per_block"),
           call.integer(quant_mode, "quant_mode"));
  return nb::make_tuple(latent.object(), rope.object());
}

/// Runs a set operator, whose arguments end with the five in `sizes`, and returns its block table.
template <class Operator, class... Arguments>
nb::object run_set(Call& call, int64_t requests, const nb::tuple& sizes, Operator function,
                   const MutableTensorView& output, const Arguments&... arguments) {
  const int64_t longest = call.integer(sizes[0], "max_input_seq_len");
  const int64_t block_size = call.integer(sizes[4], "kv_cache_tokens_per_block");
  const bool on_gpu = output.device != Device();
  if (on_gpu) cuda_helper("torch_for_results")();  // Fails before anything is written.
  call.run(function, output, arguments..., longest, call.integer(sizes[1], "num_heads"),
           call.integer(sizes[2], "kv_dim"), call.integer(sizes[3], "rope_dim"), block_size);
  const int64_t blocks = longest == 0 ? 0 : (longest - 1) / block_size + 1;
  const Tensor table =
      call.result(output.device, DType::kInt32, std::array{requests, int64_t{2}, blocks});
  if (on_gpu) {
    cuda_helper("count_up")(table.object());
  } else {
    auto* entries = static_cast<int32_t*>(table.mutable_view().data);
    std::iota(entries, entries + requests * 2 * blocks, 0);
  }
  return table.object();
}

nb::object set_mla(const Threads& threads, Any output, Any k, Any v, Any k_pe, Any num_requests,
                   Any seq_lens, const nb::tuple& sizes) {
  Call call("set_paged_kv_cache_for_mla", threads);
  const MutableTensorView buffer = call.out(output, "output");
  const int64_t requests = call.integer(num_requests, "num_requests");
  return run_set(call, requests, sizes, ops::set_paged_kv_cache_for_mla, buffer, call.in(k, "k"),
                 call.in(v, "v"), call.in(k_pe, "k_pe"), requests,
                 call.indexes(seq_lens, "cu_seq_lens"));
}

nb::object set_mla_v2(const Threads& threads, Any output, Any cached_k, Any cached_v,
                      Any cached_k_pe, Any new_k, Any new_v, Any new_k_pe, Any num_requests,
                      Any cached_lens, Any seq_lens, const nb::tuple& sizes) {
  Call call("set_paged_kv_cache_v2_for_mla", threads);
  const MutableTensorView buffer = call.out(output, "output");
  const int64_t requests = call.integer(num_requests, "num_requests");
  return run_set(call, requests, sizes, ops::set_paged_kv_cache_v2_for_mla, buffer,
                 call.in(cached_k, "cached_k"), call.in(cached_v, "cached_v"),
                 call.in(cached_k_pe, "cached_k_pe"), call.in(new_k, "new_k"),
                 call.in(new_v, "new_v"), call.in(new_k_pe, "new_k_pe"), requests,
                 call.indexes(cached_lens, "cu_ctx_cached_kv_lens"),
                 call.indexes(seq_lens, "cu_seq_lens"));
}

void synchronize(int32_t gpu) {
  CallStream stream;
  stream.on(Device::cuda(gpu));
  stream.run([&](Stream on) { ops::synchronize(Device::cuda(gpu), on); });
}

}  // namespace

void bind_ops(nb::module_& module) {
  nb::module_ ops = module.def_submodule("ops");
  nb::class_<Threads>(ops, "Threads").def(nb::init<Any, Any>(), any("count"), any("torch_library"));
  define(ops, "scatter", scatter);
  define(ops, "concat_mla", concat_mla);
  define(ops, "reconstruct", reconstruct);
  define(ops, "copy_blocks", copy_blocks);
  define(ops, "copy_listed_blocks", copy_listed_blocks);
  define(ops, "swap_blocks", swap_blocks);
  define(ops, "gather", gather);
  ops.def("empty_like", empty_like, any("output"), nb::arg("name"));
  define(ops, "append_mla", append_mla);
  define(ops, "load_mla", load_mla);
  define(ops, "set_mla", set_mla);
  define(ops, "set_mla_v2", set_mla_v2);
  ops.def("synchronize", synchronize);
  bind_attention(ops);
}

}  // namespace pagedkv::python
