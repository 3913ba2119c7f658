#include "pagedkv/ops.h"

#include <string_view>

#include "c/arguments.h"
#include "c/handles.h"
#include "c/tensors.h"
#include "pagedkv/ops_c.h"

using namespace pagedkv;
using namespace pagedkv::c;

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
