#include "c/arguments.h"
#include "c/handles.h"
#include "c/tensors.h"

using namespace pagedkv;
using namespace pagedkv::c;

void pagedkv_sequence_destroy(pagedkv_sequence* sequence) { delete sequence; }

pagedkv_status pagedkv_sequence_length(const pagedkv_sequence* sequence, int64_t* length) {
  return guard(__func__, [&] { required(length, "length") = unwrap(sequence).length(); });
}

pagedkv_status pagedkv_sequence_tokens(const pagedkv_sequence* sequence, int64_t* tokens,
                                       int64_t capacity, int64_t* count) {
  return guard(__func__, [&] { write_array(unwrap(sequence).tokens(), tokens, capacity, count); });
}

pagedkv_status pagedkv_sequence_fork(const pagedkv_sequence* sequence, int64_t at,
                                     pagedkv_sequence** branch) {
  return create(__func__, branch, [&] {
    return unwrap(sequence).fork(at == PAGEDKV_END ? std::nullopt : std::optional(at));
  });
}

pagedkv_status pagedkv_sequence_truncate(pagedkv_sequence* sequence, int64_t length) {
  return guard(__func__, [&] { unwrap(sequence).truncate(length); });
}

pagedkv_status pagedkv_sequence_rewind_point(const pagedkv_sequence* sequence, int64_t at,
                                             int64_t* point) {
  return guard(__func__, [&] { required(point, "point") = unwrap(sequence).rewind_point(at); });
}

pagedkv_status pagedkv_sequence_slide(pagedkv_sequence* sequence, int64_t window, int64_t sinks) {
  return guard(__func__, [&] { unwrap(sequence).slide(window, sinks); });
}

pagedkv_status pagedkv_sequence_keep(pagedkv_sequence* sequence, const pagedkv_range* ranges,
                                     int64_t count) {
  return guard(__func__, [&] {
    const std::vector<Range> kept = to_ranges(ranges, count, "ranges");
    unwrap(sequence).keep(kept);
  });
}

pagedkv_status pagedkv_sequence_read(const pagedkv_sequence* sequence, int64_t layer, int64_t start,
                                     int64_t stop, const DLTensor* keys, const DLTensor* values,
                                     void* stream) {
  return guard(__func__, [&] {
    unwrap(sequence).read(layer, {start, stop}, to_view(keys, "keys"), to_view(values, "values"),
                          static_cast<Stream>(stream));
  });
}

pagedkv_status pagedkv_sequence_save(const pagedkv_sequence* sequence, const char* path) {
  return guard(__func__, [&] { unwrap(sequence).save(text(path, "path")); });
}

pagedkv_status pagedkv_sequence_close(pagedkv_sequence* sequence) {
  return guard(__func__, [&] { unwrap(sequence).close(); });
}

pagedkv_status pagedkv_sequence_is_open(const pagedkv_sequence* sequence, int32_t* is_open) {
  return guard(__func__, [&] { required(is_open, "is_open") = unwrap(sequence).is_open(); });
}
