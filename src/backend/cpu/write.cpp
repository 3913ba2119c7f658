#include "backend/cpu/write.h"

#include <algorithm>

#include "backend/cpu/formats/rows.h"
#include "backend/cpu/page_layout.h"
#include "backend/cpu/scratch.h"
#include "base/check.h"
#include "base/views.h"
#include "platform/thread_pool.h"

namespace pagedkv::cpu {
namespace {

// Tokens of one head that a task writes: a few panels, so tasks seldom share a cache line.
constexpr int64_t kWriteTokens = 128;
// Scattering an element takes about as long as this many multiply-adds.
constexpr int64_t kWriteCost = 16;

}  // namespace

void NewRows::write_all(Executor& executor) const {
  const int64_t tokens = std::ssize(slots);
  const auto write_head = [&](int64_t task) {
    const int64_t first = task / kv.kv_heads * kWriteTokens;
    float* scratch = nullptr;
    borrow_scratch({{&scratch, scratch_floats()}});
    for (int64_t token = first; token < std::min(first + kWriteTokens, tokens); ++token) {
      write(token, task % kv.kv_heads, scratch);
    }
  };
  run_tasks(executor, ceil_div(tokens, kWriteTokens) * kv.kv_heads,
            tokens * kv.kv_heads * kv.keys.dim * kWriteCost, std::ref(write_head));
}

void NewRows::write(int64_t token, int64_t head, float* scratch) const {
  const Slot slot = slots[token];
  if (slot.page == kSkipped.page) return;
  const RowKernels& rows = kernels.rows;
  float* row = scratch;
  auto* encoded = reinterpret_cast<std::byte*>(scratch + std::max(kv.keys.dim, kv.values.dim));
  const auto put = [&](const PlaneView& plane) {
    rows.encode(plane, row, encoded);
    put_row(plane, encoded, plane.head(slot.page, head), slot.index);
  };
  rows.load(k.dtype, address(k, token, head), k.strides[2], kv.keys.dim, row);
  if (rotate) rotate(token, row);
  if (kv.normalization.is_set()) {
    rows.normalize(kv.normalization.head(head, kv.keys.dim), kv.keys.dim, row);
  }
  put(kv.keys);
  if (v == nullptr) return;
  rows.load(v->dtype, address(*v, token, head), v->strides[2], kv.values.dim, row);
  put(kv.values);
}

int64_t NewRows::scratch_floats() const {
  const int64_t dim = std::max(kv.keys.dim, kv.values.dim);
  return dim + stored_row_floats(dim);
}

}  // namespace pagedkv::cpu
