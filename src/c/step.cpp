#include <utility>

#include "c/arguments.h"
#include "c/handles.h"
#include "c/tensors.h"
#include "pagedkv/merge.h"

using namespace pagedkv;
using namespace pagedkv::c;

namespace {

AttendOptions to_attend_options(const pagedkv_attend_options* options) {
  const pagedkv_attend_options given = read(options, "options");
  return {.scale = unless_zero(given.scale),
          .softcap = unless_zero(given.softcap),
          .sink_logits = to_optional_view(given.sink_logits, "sink_logits"),
          .lse = to_optional_view(given.lse, "lse"),
          .alibi_slopes = to_optional_view(given.alibi_slopes, "alibi_slopes"),
          .ignore_bidirectional = given.ignore_bidirectional != 0};
}

Accept to_accept(const pagedkv_accept& accept) {
  return {.sequence = &required(accept.sequence, "a sequence of accept").sequence,
          .indexes = array(accept.indexes, accept.count, "indexes")};
}

}  // namespace

void pagedkv_step_destroy(pagedkv_step* step) { delete step; }

pagedkv_status pagedkv_step_positions(const pagedkv_step* step, int64_t* positions,
                                      int64_t capacity, int64_t* count) {
  return guard(__func__,
               [&] { write_array(unwrap(step).positions(), positions, capacity, count); });
}

pagedkv_status pagedkv_step_write(pagedkv_step* step, int64_t layer, const DLTensor* k,
                                  const DLTensor* v) {
  return guard(__func__,
               [&] { unwrap(step).write(layer, to_view(k, "k"), to_optional_view(v, "v")); });
}

pagedkv_status pagedkv_step_attend(pagedkv_step* step, int64_t layer, const DLTensor* q,
                                   const DLTensor* k, const DLTensor* v, const DLTensor* out,
                                   const pagedkv_attend_options* options) {
  return guard(__func__, [&] {
    unwrap(step).attend(layer, to_view(q, "q"), to_optional_view(k, "k"), to_optional_view(v, "v"),
                        to_view(out, "out"), to_attend_options(options));
  });
}

pagedkv_status pagedkv_step_state(const pagedkv_step* step, int64_t index, const DLTensor* out) {
  return guard(__func__, [&] { unwrap(step).state(index, to_view(out, "out")); });
}

pagedkv_status pagedkv_step_set_state(pagedkv_step* step, int64_t index, const DLTensor* values) {
  return guard(__func__, [&] { unwrap(step).set_state(index, to_view(values, "values")); });
}

pagedkv_status pagedkv_step_page_table(const pagedkv_step* step, pagedkv_page_table* table) {
  return guard(__func__, [&] {
    PageTable fresh = unwrap(step).page_table();  // Each time, since the step may have ended.
    const std::scoped_lock lock(step->mutex);
    if (!step->table) step->table = std::move(fresh);
    const PageTable& kept = *step->table;
    static_assert(sizeof(kept.copies[0]) == 2 * sizeof(int64_t));
    write({.struct_size = 0,
           .copies = reinterpret_cast<const int64_t*>(kept.copies.data()),
           .copy_count = std::ssize(kept.copies),
           .slots = kept.slots.data(),
           .slot_count = std::ssize(kept.slots),
           .indptr = kept.indptr.data(),
           .indices = kept.indices.data(),
           .last_page_len = kept.last_page_len.data(),
           .sequence_count = std::ssize(kept.last_page_len)},
          table, "table");
  });
}

pagedkv_status pagedkv_step_commit(pagedkv_step* step, const pagedkv_accept* accept,
                                   int64_t count) {
  return guard(__func__,
               [&] { unwrap(step).commit(read_each(accept, count, "accept", to_accept)); });
}

pagedkv_status pagedkv_step_abort(pagedkv_step* step) {
  return guard(__func__, [&] { unwrap(step).abort(); });
}

pagedkv_status pagedkv_step_is_open(const pagedkv_step* step, int32_t* is_open) {
  return guard(__func__, [&] { required(is_open, "is_open") = unwrap(step).is_open(); });
}

pagedkv_status pagedkv_merge_states(const DLTensor* outs, const DLTensor* lses, int64_t count,
                                    const DLTensor* out, const DLTensor* lse, void* stream) {
  return guard(__func__, [&] {
    merge_states(to_views(outs, count, "outs"), to_views(lses, count, "lses"), to_view(out, "out"),
                 to_view(lse, "lse"), static_cast<Stream>(stream));
  });
}
