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

void write(const KvView& kv, std::span<const Slot> slots, const TensorView& k, const TensorView* v,
           const KeyRotation& rotate, const KernelSet& kernels, Executor& executor) {
  const RowKernels& rows = kernels.rows;
  const int64_t tokens = std::ssize(slots);
  const auto write_head = [&](int64_t task) {
    const int64_t head = task % kv.kv_heads;
    const int64_t first = task / kv.kv_heads * kWriteTokens;
    float* row = nullptr;
    float* encoded = nullptr;
    const int64_t dim = std::max(kv.keys.dim, kv.values.dim);
    borrow_scratch({{&row, dim}, {&encoded, stored_row_floats(dim)}});
    for (int64_t token = first; token < std::min(first + kWriteTokens, tokens); ++token) {
      if (slots[token].page == kSkipped.page) continue;
      const auto put = [&](const PlaneView& plane) {
        auto* bytes = reinterpret_cast<std::byte*>(encoded);
        rows.encode(plane, row, bytes);
        put_row(plane, bytes, plane.head(slots[token].page, head), slots[token].index);
      };
      rows.load(k.dtype, address(k, token, head), k.strides[2], kv.keys.dim, row);
      if (rotate) rotate(token, row);
      put(kv.keys);
      if (v == nullptr) continue;
      rows.load(v->dtype, address(*v, token, head), v->strides[2], kv.values.dim, row);
      put(kv.values);
    }
  };
  run_tasks(executor, ceil_div(tokens, kWriteTokens) * kv.kv_heads,
            tokens * kv.kv_heads * kv.keys.dim * kWriteCost, std::ref(write_head));
}

}  // namespace pagedkv::cpu
