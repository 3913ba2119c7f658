// The binary interface, which is permanent. This file, in strict C99, stops compiling or linking
// when a constant, a field or a function changes. Lines may be added, and a struct's size may rise
// with new fields at its end; nothing else here may ever change.
#include <pagedkv/ops_c.h>
#include <pagedkv/pagedkv_c.h>
#include <stddef.h>

#define CONSTANT(name, value) typedef char value_of_##name[(name) == (value) ? 1 : -1]
#define TYPE(name, type) name* const type_of_##name = (type*)0
#define FUNCTION(result, name, parameters) result(*const address_of_##name) parameters = name

// Offsets are those of 64-bit pointers. A size is a multiple of 8 with no padding in it, since a
// later field must never lie where an older program left stray bytes.
#define LAYOUT(label, holds) typedef char label[sizeof(void*) != 8 || (holds) ? 1 : -1]
#define STRUCT(name, size)                                  \
  LAYOUT(size_of_##name, sizeof(pagedkv_##name) == (size)); \
  static pagedkv_##name name
#define FIELD(name, offset, type, field)                                           \
  LAYOUT(offset_of_##name##_##field, offsetof(pagedkv_##name, field) == (offset)); \
  type* const type_of_##name##_##field = &name.field

typedef void* (*Buffer)(void*, int64_t, int64_t);
typedef void (*Task)(void*, int64_t);
typedef void (*Contains)(void*, const char* const*, int64_t, int32_t*);
typedef void (*Get)(void*, const char* const*, int64_t, Buffer, void*, int32_t*);
typedef void (*Put)(void*, const char* const*, const void* const*, const int64_t*, int64_t,
                    int32_t*);
typedef void (*ParallelFor)(void*, int64_t, Task, void*);
typedef void (*Destroy)(void*);

TYPE(pagedkv_status, int32_t);
TYPE(pagedkv_format, int32_t);
TYPE(pagedkv_key_status, int32_t);
TYPE(pagedkv_buffer_fn, Buffer);
TYPE(pagedkv_task_fn, Task);

CONSTANT(PAGEDKV_OK, 0);
CONSTANT(PAGEDKV_INVALID_ARGUMENT, 1);
CONSTANT(PAGEDKV_OUT_OF_PAGES, 2);
CONSTANT(PAGEDKV_CANNOT_REWIND, 3);
CONSTANT(PAGEDKV_BAD_RECORD, 4);
CONSTANT(PAGEDKV_IO_ERROR, 5);
CONSTANT(PAGEDKV_OUT_OF_MEMORY, 6);
CONSTANT(PAGEDKV_ERROR, 7);
CONSTANT(PAGEDKV_FORMAT_FLOAT32, 1);
CONSTANT(PAGEDKV_FORMAT_FLOAT16, 2);
CONSTANT(PAGEDKV_FORMAT_BFLOAT16, 3);
CONSTANT(PAGEDKV_FORMAT_FLOAT8_E4M3, 4);
CONSTANT(PAGEDKV_FORMAT_FLOAT8_E5M2, 5);
CONSTANT(PAGEDKV_FORMAT_INT8, 6);
CONSTANT(PAGEDKV_FORMAT_INT4, 7);
CONSTANT(PAGEDKV_END, 0x7fffffffffffffff);
CONSTANT(PAGEDKV_KEY_FAILED, 0);
CONSTANT(PAGEDKV_KEY_OK, 1);
CONSTANT(PAGEDKV_KEY_MISSING, 2);
// These are there whichever release of DLPack the build found.
CONSTANT(kDLFloat8_e4m3fn, 10);
CONSTANT(kDLFloat8_e5m2, 12);

STRUCT(rope, 64);
FIELD(rope, 0, int64_t, struct_size);
FIELD(rope, 8, double, theta);
FIELD(rope, 16, double, scale);
FIELD(rope, 24, const double*, frequencies);
FIELD(rope, 32, int64_t, frequency_count);
FIELD(rope, 40, int64_t, dim);
FIELD(rope, 48, int64_t, interleaved);
FIELD(rope, 56, int64_t, by_rank);

STRUCT(layer, 136);
FIELD(layer, 0, int64_t, struct_size);
FIELD(layer, 8, int64_t, query_heads);
FIELD(layer, 16, int64_t, kv_heads);
FIELD(layer, 24, int64_t, head_dim);
FIELD(layer, 32, pagedkv_format, format);
FIELD(layer, 36, pagedkv_format, value_format);
FIELD(layer, 40, int64_t, value_dim);
FIELD(layer, 48, float, key_scale);
FIELD(layer, 52, float, value_scale);
FIELD(layer, 56, int64_t, window);
FIELD(layer, 64, const pagedkv_rope*, rope);
FIELD(layer, 72, int64_t, latent);
FIELD(layer, 80, int64_t, has_shares);
FIELD(layer, 88, int64_t, shares);
FIELD(layer, 96, const float*, key_center);
FIELD(layer, 104, int64_t, key_center_count);
FIELD(layer, 112, const float*, key_spread);
FIELD(layer, 120, int64_t, key_spread_count);
FIELD(layer, 128, int64_t, chunk);

STRUCT(state, 40);
FIELD(state, 0, int64_t, struct_size);
FIELD(state, 8, const int64_t*, shape);
FIELD(state, 16, int32_t, ndim);
FIELD(state, 20, DLDataType, dtype);
FIELD(state, 24, const void*, initial);
FIELD(state, 32, int64_t, initial_size);

STRUCT(spill, 24);
FIELD(spill, 0, int64_t, struct_size);
FIELD(spill, 8, const char*, directory);
FIELD(spill, 16, int64_t, size);

STRUCT(cache_options, 120);
FIELD(cache_options, 0, int64_t, struct_size);
FIELD(cache_options, 8, const pagedkv_layer*, layers);
FIELD(cache_options, 16, int64_t, layer_count);
FIELD(cache_options, 24, int64_t, memory);
FIELD(cache_options, 32, const pagedkv_state*, states);
FIELD(cache_options, 40, int64_t, state_count);
FIELD(cache_options, 48, int64_t, page_size);
FIELD(cache_options, 56, int64_t, rewind);
FIELD(cache_options, 64, const char*, device);
FIELD(cache_options, 72, int64_t, threads);
FIELD(cache_options, 80, pagedkv_executor*, executor);
FIELD(cache_options, 88, const pagedkv_spill*, spill);
FIELD(cache_options, 96, const char*, model_id);
FIELD(cache_options, 104, pagedkv_store* const*, stores);
FIELD(cache_options, 112, int64_t, store_count);

STRUCT(lookup_options, 40);
FIELD(lookup_options, 0, int64_t, struct_size);
FIELD(lookup_options, 8, const char*, scope);
FIELD(lookup_options, 16, int64_t, has_limit);
FIELD(lookup_options, 24, int64_t, limit);
FIELD(lookup_options, 32, int64_t, no_stores);

STRUCT(append, 56);
FIELD(append, 0, int64_t, struct_size);
FIELD(append, 8, pagedkv_sequence*, sequence);
FIELD(append, 16, int64_t, count);
FIELD(append, 24, const int64_t*, tokens);
FIELD(append, 32, const int64_t*, parents);
FIELD(append, 40, const pagedkv_range*, bidirectional);
FIELD(append, 48, int64_t, bidirectional_count);

STRUCT(step_options, 24);
FIELD(step_options, 0, int64_t, struct_size);
FIELD(step_options, 8, void*, stream);
FIELD(step_options, 16, int64_t, per_token);

STRUCT(stats, 80);
FIELD(stats, 0, int64_t, struct_size);
FIELD(stats, 8, int64_t, page_size);
FIELD(stats, 16, int64_t, used_bytes);
FIELD(stats, 24, int64_t, cached_bytes);
FIELD(stats, 32, int64_t, free_bytes);
FIELD(stats, 40, int64_t, spilled_bytes);
FIELD(stats, 48, int64_t, lookup_tokens);
FIELD(stats, 56, int64_t, hit_tokens);
FIELD(stats, 64, int64_t, evicted_pages);
FIELD(stats, 72, int64_t, store_errors);

STRUCT(range, 16);
FIELD(range, 0, int64_t, start);
FIELD(range, 8, int64_t, stop);

STRUCT(attend_options, 48);
FIELD(attend_options, 0, int64_t, struct_size);
FIELD(attend_options, 8, float, scale);
FIELD(attend_options, 12, float, softcap);
FIELD(attend_options, 16, const DLTensor*, sink_logits);
FIELD(attend_options, 24, const DLTensor*, lse);
FIELD(attend_options, 32, const DLTensor*, alibi_slopes);
FIELD(attend_options, 40, int64_t, ignore_bidirectional);

STRUCT(accept, 32);
FIELD(accept, 0, int64_t, struct_size);
FIELD(accept, 8, const pagedkv_sequence*, sequence);
FIELD(accept, 16, const int64_t*, indexes);
FIELD(accept, 24, int64_t, count);

STRUCT(page_table, 72);
FIELD(page_table, 0, int64_t, struct_size);
FIELD(page_table, 8, const int64_t*, copies);
FIELD(page_table, 16, int64_t, copy_count);
FIELD(page_table, 24, const int64_t*, slots);
FIELD(page_table, 32, int64_t, slot_count);
FIELD(page_table, 40, const int32_t*, indptr);
FIELD(page_table, 48, const int32_t*, indices);
FIELD(page_table, 56, const int32_t*, last_page_len);
FIELD(page_table, 64, int64_t, sequence_count);

STRUCT(directory_options, 16);
FIELD(directory_options, 0, int64_t, struct_size);
FIELD(directory_options, 8, int64_t, size);

STRUCT(store_callbacks, 48);
FIELD(store_callbacks, 0, int64_t, struct_size);
FIELD(store_callbacks, 8, void*, context);
FIELD(store_callbacks, 16, Contains, contains);
FIELD(store_callbacks, 24, Get, get);
FIELD(store_callbacks, 32, Put, put);
FIELD(store_callbacks, 40, Destroy, destroy);

STRUCT(executor_callbacks, 32);
FIELD(executor_callbacks, 0, int64_t, struct_size);
FIELD(executor_callbacks, 8, void*, context);
FIELD(executor_callbacks, 16, ParallelFor, parallel_for);
FIELD(executor_callbacks, 24, Destroy, destroy);

STRUCT(record_info, 72);
FIELD(record_info, 0, int64_t, struct_size);
FIELD(record_info, 8, int64_t, version);
FIELD(record_info, 16, const char*, kind);
FIELD(record_info, 24, const char*, model_id);
FIELD(record_info, 32, int64_t, model_id_size);
FIELD(record_info, 40, int64_t, length);
FIELD(record_info, 48, int64_t, bytes);
FIELD(record_info, 56, int64_t, metadata_count);
FIELD(record_info, 64, int64_t, tensor_count);

STRUCT(record_tensor, 40);
FIELD(record_tensor, 0, int64_t, struct_size);
FIELD(record_tensor, 8, const char*, name);
FIELD(record_tensor, 16, const char*, dtype);
FIELD(record_tensor, 24, const int64_t*, shape);
FIELD(record_tensor, 32, int64_t, ndim);

STRUCT(build_info, 72);
FIELD(build_info, 0, int64_t, struct_size);
FIELD(build_info, 8, const char*, version);
FIELD(build_info, 16, const char*, cpu_target);
FIELD(build_info, 24, const char* const*, cpu_targets);
FIELD(build_info, 32, int64_t, cpu_target_count);
FIELD(build_info, 40, const char* const*, back_ends);
FIELD(build_info, 48, int64_t, back_end_count);
FIELD(build_info, 56, int64_t, available_cpus);
FIELD(build_info, 64, int64_t, memory_limit);

FUNCTION(const char*, pagedkv_last_error, (void));
FUNCTION(int32_t, pagedkv_last_errno, (void));
FUNCTION(pagedkv_status, pagedkv_cache_create, (const pagedkv_cache_options*, pagedkv_cache**));
FUNCTION(void, pagedkv_cache_destroy, (pagedkv_cache*));
FUNCTION(pagedkv_status, pagedkv_cache_sequence,
         (pagedkv_cache*, const int64_t*, int64_t, const pagedkv_lookup_options*,
          pagedkv_sequence**));
FUNCTION(pagedkv_status, pagedkv_cache_match,
         (const pagedkv_cache*, const int64_t*, int64_t, const pagedkv_lookup_options*, int64_t*));
FUNCTION(pagedkv_status, pagedkv_cache_prefetch,
         (pagedkv_cache*, const int64_t*, int64_t, const pagedkv_lookup_options*,
          pagedkv_prefetch**));
FUNCTION(pagedkv_status, pagedkv_prefetch_done, (const pagedkv_prefetch*, int32_t*));
FUNCTION(pagedkv_status, pagedkv_prefetch_wait, (const pagedkv_prefetch*));
FUNCTION(void, pagedkv_prefetch_destroy, (pagedkv_prefetch*));
FUNCTION(pagedkv_status, pagedkv_cache_last_store_error, (const pagedkv_cache*, const char**));
FUNCTION(pagedkv_status, pagedkv_cache_load, (pagedkv_cache*, const char*, pagedkv_sequence**));
FUNCTION(pagedkv_status, pagedkv_cache_flush, (pagedkv_cache*));
FUNCTION(pagedkv_status, pagedkv_cache_step,
         (pagedkv_cache*, const pagedkv_append*, int64_t, const pagedkv_step_options*,
          pagedkv_step**));
FUNCTION(pagedkv_status, pagedkv_cache_fits,
         (const pagedkv_cache*, const pagedkv_append*, int64_t, const pagedkv_step_options*,
          int32_t*));
FUNCTION(pagedkv_status, pagedkv_cache_drop_cached, (pagedkv_cache*));
FUNCTION(pagedkv_status, pagedkv_cache_stats, (const pagedkv_cache*, pagedkv_stats*));
FUNCTION(pagedkv_status, pagedkv_cache_page_count, (const pagedkv_cache*, int64_t*));
FUNCTION(void, pagedkv_sequence_destroy, (pagedkv_sequence*));
FUNCTION(pagedkv_status, pagedkv_sequence_length, (const pagedkv_sequence*, int64_t*));
FUNCTION(pagedkv_status, pagedkv_sequence_tokens,
         (const pagedkv_sequence*, int64_t*, int64_t, int64_t*));
FUNCTION(pagedkv_status, pagedkv_sequence_fork,
         (const pagedkv_sequence*, int64_t, pagedkv_sequence**));
FUNCTION(pagedkv_status, pagedkv_sequence_truncate, (pagedkv_sequence*, int64_t));
FUNCTION(pagedkv_status, pagedkv_sequence_rewind_point,
         (const pagedkv_sequence*, int64_t, int64_t*));
FUNCTION(pagedkv_status, pagedkv_sequence_slide, (pagedkv_sequence*, int64_t, int64_t));
FUNCTION(pagedkv_status, pagedkv_sequence_keep, (pagedkv_sequence*, const pagedkv_range*, int64_t));
FUNCTION(pagedkv_status, pagedkv_sequence_read,
         (const pagedkv_sequence*, int64_t, int64_t, int64_t, const DLTensor*, const DLTensor*,
          void*));
FUNCTION(pagedkv_status, pagedkv_sequence_save, (const pagedkv_sequence*, const char*));
FUNCTION(pagedkv_status, pagedkv_sequence_close, (pagedkv_sequence*));
FUNCTION(pagedkv_status, pagedkv_sequence_is_open, (const pagedkv_sequence*, int32_t*));
FUNCTION(void, pagedkv_step_destroy, (pagedkv_step*));
FUNCTION(pagedkv_status, pagedkv_step_positions,
         (const pagedkv_step*, int64_t*, int64_t, int64_t*));
FUNCTION(pagedkv_status, pagedkv_step_write,
         (pagedkv_step*, int64_t, const DLTensor*, const DLTensor*));
FUNCTION(pagedkv_status, pagedkv_step_attend,
         (pagedkv_step*, int64_t, const DLTensor*, const DLTensor*, const DLTensor*,
          const DLTensor*, const pagedkv_attend_options*));
FUNCTION(pagedkv_status, pagedkv_step_state, (const pagedkv_step*, int64_t, const DLTensor*));
FUNCTION(pagedkv_status, pagedkv_step_set_state, (pagedkv_step*, int64_t, const DLTensor*));
FUNCTION(pagedkv_status, pagedkv_step_page_table, (const pagedkv_step*, pagedkv_page_table*));
FUNCTION(pagedkv_status, pagedkv_step_commit, (pagedkv_step*, const pagedkv_accept*, int64_t));
FUNCTION(pagedkv_status, pagedkv_step_abort, (pagedkv_step*));
FUNCTION(pagedkv_status, pagedkv_step_is_open, (const pagedkv_step*, int32_t*));
FUNCTION(pagedkv_status, pagedkv_merge_states,
         (const DLTensor*, const DLTensor*, int64_t, const DLTensor*, const DLTensor*, void*));
FUNCTION(pagedkv_status, pagedkv_directory_store_create,
         (const char*, const pagedkv_directory_options*, pagedkv_store**));
FUNCTION(pagedkv_status, pagedkv_valkey_store_create, (const char*, pagedkv_store**));
FUNCTION(pagedkv_status, pagedkv_store_create, (const pagedkv_store_callbacks*, pagedkv_store**));
FUNCTION(void, pagedkv_store_destroy, (pagedkv_store*));
FUNCTION(pagedkv_status, pagedkv_store_contains,
         (pagedkv_store*, const char* const*, int64_t, pagedkv_key_status*));
FUNCTION(pagedkv_status, pagedkv_store_get,
         (pagedkv_store*, const char* const*, int64_t, pagedkv_buffer_fn, void*,
          pagedkv_key_status*));
FUNCTION(pagedkv_status, pagedkv_store_put,
         (pagedkv_store*, const char* const*, const void* const*, const int64_t*, int64_t,
          pagedkv_key_status*));
FUNCTION(pagedkv_status, pagedkv_executor_create,
         (const pagedkv_executor_callbacks*, pagedkv_executor**));
FUNCTION(void, pagedkv_executor_destroy, (pagedkv_executor*));
FUNCTION(pagedkv_status, pagedkv_inspect_record, (const char*, pagedkv_record**));
FUNCTION(pagedkv_status, pagedkv_verify_record, (const char*, pagedkv_record**));
FUNCTION(void, pagedkv_record_destroy, (pagedkv_record*));
FUNCTION(pagedkv_status, pagedkv_record_get_info, (const pagedkv_record*, pagedkv_record_info*));
FUNCTION(pagedkv_status, pagedkv_record_get_metadata,
         (const pagedkv_record*, int64_t, const char**, const char**));
FUNCTION(pagedkv_status, pagedkv_record_get_tensor,
         (const pagedkv_record*, int64_t, pagedkv_record_tensor*));
FUNCTION(pagedkv_status, pagedkv_get_build_info, (pagedkv_build_info*));

STRUCT(ops_options, 24);
FIELD(ops_options, 0, int64_t, struct_size);
FIELD(ops_options, 8, pagedkv_executor*, executor);
FIELD(ops_options, 16, void*, stream);

FUNCTION(pagedkv_status, pagedkv_ops_synchronize, (DLDevice, void*));
FUNCTION(pagedkv_status, pagedkv_ops_reshape_and_cache,
         (const DLTensor*, const DLTensor*, const DLTensor*, const DLTensor*, const DLTensor*,
          const char*, const DLTensor*, const DLTensor*, const pagedkv_ops_options*));
FUNCTION(pagedkv_status, pagedkv_ops_reshape_and_cache_flash,
         (const DLTensor*, const DLTensor*, const DLTensor*, const DLTensor*, const DLTensor*,
          const char*, const DLTensor*, const DLTensor*, const pagedkv_ops_options*));
FUNCTION(pagedkv_status, pagedkv_ops_concat_and_cache_mla,
         (const DLTensor*, const DLTensor*, const DLTensor*, const DLTensor*, const char*,
          const DLTensor*, const pagedkv_ops_options*));
FUNCTION(pagedkv_status, pagedkv_ops_copy_blocks,
         (const DLTensor*, int64_t, const DLTensor*, const pagedkv_ops_options*));
FUNCTION(pagedkv_status, pagedkv_ops_swap_blocks,
         (const DLTensor*, const DLTensor*, int64_t, const DLTensor*, const pagedkv_ops_options*));

STRUCT(ops_plan_options, 72);
FIELD(ops_plan_options, 0, int64_t, struct_size);
FIELD(ops_plan_options, 8, int64_t, non_causal);
FIELD(ops_plan_options, 16, int64_t, window);
FIELD(ops_plan_options, 24, int64_t, chunk);
FIELD(ops_plan_options, 32, const DLTensor*, visible_starts);
FIELD(ops_plan_options, 40, const DLTensor*, visible_ranges);
FIELD(ops_plan_options, 48, int64_t, max_tokens);
FIELD(ops_plan_options, 56, int64_t, max_blocks);
FIELD(ops_plan_options, 64, void*, stream);

STRUCT(ops_refill_options, 32);
FIELD(ops_refill_options, 0, int64_t, struct_size);
FIELD(ops_refill_options, 8, const DLTensor*, visible_starts);
FIELD(ops_refill_options, 16, const DLTensor*, visible_ranges);
FIELD(ops_refill_options, 24, void*, stream);

STRUCT(ops_attention_options, 40);
FIELD(ops_attention_options, 0, int64_t, struct_size);
FIELD(ops_attention_options, 8, float, scale);
FIELD(ops_attention_options, 12, float, softcap);
FIELD(ops_attention_options, 16, const DLTensor*, sink_logits);
FIELD(ops_attention_options, 24, const DLTensor*, lse);
FIELD(ops_attention_options, 32, const DLTensor*, alibi_slopes);

FUNCTION(pagedkv_status, pagedkv_ops_plan_attention,
         (const DLTensor*, const DLTensor*, const DLTensor*, int64_t,
          const pagedkv_ops_plan_options*, pagedkv_ops_attention_plan**));
FUNCTION(void, pagedkv_ops_attention_plan_destroy, (pagedkv_ops_attention_plan*));
FUNCTION(pagedkv_status, pagedkv_ops_attention_plan_tokens,
         (const pagedkv_ops_attention_plan*, int64_t*));
FUNCTION(pagedkv_status, pagedkv_ops_attention_plan_refill,
         (pagedkv_ops_attention_plan*, const DLTensor*, const DLTensor*, const DLTensor*,
          const pagedkv_ops_refill_options*));
FUNCTION(pagedkv_status, pagedkv_ops_paged_attention,
         (const pagedkv_ops_attention_plan*, const DLTensor*, const DLTensor*, const DLTensor*,
          const DLTensor*, const pagedkv_ops_attention_options*, const char*, const DLTensor*,
          const DLTensor*, const pagedkv_ops_options*));
FUNCTION(pagedkv_status, pagedkv_ops_packed_bytes, (const pagedkv_layer*, int64_t, int64_t*));
FUNCTION(pagedkv_status, pagedkv_ops_write_packed,
         (const pagedkv_layer*, const DLTensor*, const DLTensor*, const DLTensor*, const DLTensor*,
          const pagedkv_ops_options*));
FUNCTION(pagedkv_status, pagedkv_ops_packed_attention,
         (const pagedkv_ops_attention_plan*, const pagedkv_layer*, const DLTensor*, const DLTensor*,
          const DLTensor*, const pagedkv_ops_attention_options*, const pagedkv_ops_options*));
