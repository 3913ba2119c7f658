#include "pagedkv/ops.h"

#include <optional>
#include <string_view>

#include "c/arguments.h"
#include "c/handles.h"
#include "c/options.h"
#include "c/tensors.h"
#include "pagedkv/ops_c.h"
#include "pagedkv/paged_attention.h"

using namespace pagedkv;
using namespace pagedkv::c;

struct pagedkv_ops_attention_plan {
  ops::AttentionPlan plan;
};

namespace {

ops::Options to_ops_options(const pagedkv_ops_options* options) {
  const pagedkv_ops_options given = read(options, "options");
  return {.executor = given.executor != nullptr ? given.executor->executor.get() : nullptr,
          .stream = static_cast<Stream>(given.stream)};
}

std::string_view to_cache_dtype(const char* name) { return name != nullptr ? name : "auto"; }

ops::Scale to_scale(const DLTensor* scale, const char* name) {
  if (scale == nullptr) return 1.0F;
  return TensorView(to_view(scale, name));
}

std::optional<ops::VisibleRanges> to_visible(const DLTensor* starts, const DLTensor* ranges) {
  if (starts == nullptr && ranges == nullptr) return std::nullopt;
  return ops::VisibleRanges{to_view(starts, "visible_starts"), to_view(ranges, "visible_ranges")};
}

ops::PlanOptions to_plan_options(const pagedkv_ops_plan_options* options) {
  const pagedkv_ops_plan_options given = read(options, "options");
  return {.causal = given.non_causal == 0,
          .window = unless_zero(given.window),
          .chunk = unless_zero(given.chunk),
          .visible = to_visible(given.visible_starts, given.visible_ranges),
          .max_tokens = unless_zero(given.max_tokens),
          .max_blocks = unless_zero(given.max_blocks),
          .stream = static_cast<Stream>(given.stream)};
}

ops::AttentionOptions to_attention_options(const pagedkv_ops_attention_options* attention) {
  const pagedkv_ops_attention_options given = read(attention, "attention");
  return {.scale = unless_zero(given.scale),
          .softcap = unless_zero(given.softcap),
          .sink_logits = to_optional_view(given.sink_logits, "sink_logits"),
          .lse = to_optional_view(given.lse, "lse"),
          .alibi_slopes = to_optional_view(given.alibi_slopes, "alibi_slopes")};
}

Layer read_layer(const pagedkv_layer* layer) {
  return to_layer(read(&required(layer, "layer"), "layer"));
}

/// The body of the C function called `function`, for either layout of the caches.
pagedkv_status scatter(const char* function, decltype(ops::reshape_and_cache)& run,
                       const DLTensor* key, const DLTensor* value, const DLTensor* key_cache,
                       const DLTensor* value_cache, const DLTensor* slot_mapping,
                       const char* kv_cache_dtype, const DLTensor* k_scale, const DLTensor* v_scale,
                       const pagedkv_ops_options* options) {
  return guard(function, [&] {
    run(to_view(key, "key"), to_view(value, "value"), to_view(key_cache, "key_cache"),
        to_view(value_cache, "value_cache"), to_view(slot_mapping, "slot_mapping"),
        to_cache_dtype(kv_cache_dtype), to_scale(k_scale, "k_scale"), to_scale(v_scale, "v_scale"),
        to_ops_options(options));
  });
}

}  // namespace

pagedkv_status pagedkv_ops_synchronize(DLDevice device, void* stream) {
  return guard(__func__,
               [&] { ops::synchronize(to_device(device, "device"), static_cast<Stream>(stream)); });
}

pagedkv_status pagedkv_ops_reshape_and_cache(const DLTensor* key, const DLTensor* value,
                                             const DLTensor* key_cache, const DLTensor* value_cache,
                                             const DLTensor* slot_mapping,
                                             const char* kv_cache_dtype, const DLTensor* k_scale,
                                             const DLTensor* v_scale,
                                             const pagedkv_ops_options* options) {
  return scatter(__func__, ops::reshape_and_cache, key, value, key_cache, value_cache, slot_mapping,
                 kv_cache_dtype, k_scale, v_scale, options);
}

pagedkv_status pagedkv_ops_reshape_and_cache_flash(
    const DLTensor* key, const DLTensor* value, const DLTensor* key_cache,
    const DLTensor* value_cache, const DLTensor* slot_mapping, const char* kv_cache_dtype,
    const DLTensor* k_scale, const DLTensor* v_scale, const pagedkv_ops_options* options) {
  return scatter(__func__, ops::reshape_and_cache_flash, key, value, key_cache, value_cache,
                 slot_mapping, kv_cache_dtype, k_scale, v_scale, options);
}

pagedkv_status pagedkv_ops_concat_and_cache_mla(const DLTensor* kv_c, const DLTensor* k_pe,
                                                const DLTensor* kv_cache,
                                                const DLTensor* slot_mapping,
                                                const char* kv_cache_dtype, const DLTensor* scale,
                                                const pagedkv_ops_options* options) {
  return guard(__func__, [&] {
    ops::concat_and_cache_mla(to_view(kv_c, "kv_c"), to_view(k_pe, "k_pe"),
                              to_view(kv_cache, "kv_cache"), to_view(slot_mapping, "slot_mapping"),
                              to_cache_dtype(kv_cache_dtype), to_scale(scale, "scale"),
                              to_ops_options(options));
  });
}

pagedkv_status pagedkv_ops_copy_blocks(const DLTensor* caches, int64_t count,
                                       const DLTensor* block_mapping,
                                       const pagedkv_ops_options* options) {
  return guard(__func__, [&] {
    ops::copy_blocks(to_views<MutableTensorView>(caches, count, "caches"),
                     to_view(block_mapping, "block_mapping"), to_ops_options(options));
  });
}

pagedkv_status pagedkv_ops_swap_blocks(const DLTensor* src, const DLTensor* dst,
                                       int64_t block_size_in_bytes, const DLTensor* block_mapping,
                                       const pagedkv_ops_options* options) {
  return guard(__func__, [&] {
    const TensorView from = to_view(src, "src");
    const MutableTensorView to = to_view(dst, "dst");
    const TensorView pairs = to_view(block_mapping, "block_mapping");
    if (block_size_in_bytes == 0) {
      ops::swap_blocks(from, to, pairs, to_ops_options(options));
    } else {
      ops::swap_blocks(from, to, block_size_in_bytes, pairs, to_ops_options(options));
    }
  });
}

pagedkv_status pagedkv_ops_plan_attention(const DLTensor* query_starts, const DLTensor* kv_lengths,
                                          const DLTensor* block_tables, int64_t block_size,
                                          const pagedkv_ops_plan_options* options,
                                          pagedkv_ops_attention_plan** plan) {
  return create(__func__, plan, [&] {
    return ops::plan_attention(
        to_view(query_starts, "query_starts"), to_view(kv_lengths, "kv_lengths"),
        to_view(block_tables, "block_tables"), block_size, to_plan_options(options));
  });
}

void pagedkv_ops_attention_plan_destroy(pagedkv_ops_attention_plan* plan) { delete plan; }

pagedkv_status pagedkv_ops_attention_plan_tokens(const pagedkv_ops_attention_plan* plan,
                                                 int64_t* tokens) {
  return guard(__func__,
               [&] { required(tokens, "tokens") = required(plan, "plan").plan.tokens(); });
}

pagedkv_status pagedkv_ops_attention_plan_refill(pagedkv_ops_attention_plan* plan,
                                                 const DLTensor* query_starts,
                                                 const DLTensor* kv_lengths,
                                                 const DLTensor* block_tables,
                                                 const pagedkv_ops_refill_options* options) {
  return guard(__func__, [&] {
    const pagedkv_ops_refill_options given = read(options, "options");
    required(plan, "plan")
        .plan.refill(to_view(query_starts, "query_starts"), to_view(kv_lengths, "kv_lengths"),
                     to_view(block_tables, "block_tables"),
                     {.visible = to_visible(given.visible_starts, given.visible_ranges),
                      .stream = static_cast<Stream>(given.stream)});
  });
}

pagedkv_status pagedkv_ops_paged_attention(const pagedkv_ops_attention_plan* plan,
                                           const DLTensor* q, const DLTensor* key_cache,
                                           const DLTensor* value_cache, const DLTensor* out,
                                           const pagedkv_ops_attention_options* attention,
                                           const char* kv_cache_dtype, const DLTensor* k_scale,
                                           const DLTensor* v_scale,
                                           const pagedkv_ops_options* options) {
  return guard(__func__, [&] {
    ops::paged_attention(required(plan, "plan").plan, to_view(q, "q"),
                         to_view(key_cache, "key_cache"), to_view(value_cache, "value_cache"),
                         to_view(out, "out"), to_attention_options(attention),
                         to_cache_dtype(kv_cache_dtype), to_scale(k_scale, "k_scale"),
                         to_scale(v_scale, "v_scale"), to_ops_options(options));
  });
}

pagedkv_status pagedkv_ops_packed_bytes(const pagedkv_layer* layer, int64_t block_size,
                                        int64_t* bytes) {
  return guard(__func__, [&] {
    required(bytes, "bytes") = ops::packed_bytes(read_layer(layer), block_size);
  });
}

pagedkv_status pagedkv_ops_write_packed(const pagedkv_layer* layer, const DLTensor* k,
                                        const DLTensor* v, const DLTensor* pool,
                                        const DLTensor* slot_mapping,
                                        const pagedkv_ops_options* options) {
  return guard(__func__, [&] {
    ops::write_packed(read_layer(layer), to_view(k, "k"), to_optional_view(v, "v"),
                      to_view(pool, "pool"), to_view(slot_mapping, "slot_mapping"),
                      to_ops_options(options));
  });
}

pagedkv_status pagedkv_ops_packed_attention(const pagedkv_ops_attention_plan* plan,
                                            const pagedkv_layer* layer, const DLTensor* q,
                                            const DLTensor* pool, const DLTensor* out,
                                            const pagedkv_ops_attention_options* attention,
                                            const pagedkv_ops_options* options) {
  return guard(__func__, [&] {
    ops::packed_attention(required(plan, "plan").plan, read_layer(layer), to_view(q, "q"),
                          to_view(pool, "pool"), to_view(out, "out"),
                          to_attention_options(attention), to_ops_options(options));
  });
}
