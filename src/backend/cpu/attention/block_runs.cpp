#include "backend/cpu/attention/block_runs.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

namespace pagedkv::cpu {
namespace {

uintptr_t address_of(const std::byte* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

void add_piece(const PlaneView& plane, const Piece& piece, Runs& runs) {
  const uintptr_t head = address_of(piece.in(plane));
  const int64_t start = piece.slot & -plane.panel;
  const int64_t slots = ((piece.slot + piece.count + plane.panel - 1) & -plane.panel) - start;
  if (is_integer(plane.format)) {
    runs.add(head + plane.affine_at(start), slots * int64_t{sizeof(Affine)});
  }
  const uintptr_t first = head + plane.codes_at(start);
  const int64_t bytes = plane.row_code_bytes();
  const int64_t run = slots * plane.slot_stride;
  if (!plane.scattered()) {
    if (plane.slot_stride == bytes) return runs.add(first, run);
    for (int64_t i = 0; i < slots; ++i) runs.add(first + i * plane.slot_stride, bytes);
  } else if (run > 0 && run <= plane.unit_stride) {
    const int64_t units = bytes / (plane.interleaved() ? plane.slot_stride : plane.unit_bytes);
    // One run serves if the piece fills most of what lies between its first unit and its last.
    if (plane.unit_stride <= 2 * run) return runs.add(first, (units - 1) * plane.unit_stride + run);
    for (int64_t i = 0; i < units; ++i) runs.add(first + i * plane.unit_stride, run);
  }
}

/// The slots, or the heads, of a piece.
struct Axis {
  int64_t count;
  int64_t stride;
};

void add_rows(const PlaneView& plane, int64_t row_bytes, int64_t heads, const KeyBlock& block,
              Lookahead& lookahead) {
  Runs runs;
  for (const Piece& piece : block.pieces()) {
    uintptr_t start = address_of(piece.in(plane) + piece.slot * plane.slot_stride);
    std::array<Axis, 2> axes{{{piece.count, plane.slot_stride}, {heads, plane.head_stride}}};
    for (Axis& axis : axes) {
      if (axis.stride < 0) start += (axis.count - 1) * axis.stride;
      axis.stride = std::abs(axis.stride);
    }
    if (axes[0].stride > axes[1].stride) std::swap(axes[0], axes[1]);
    int64_t bytes = row_bytes;
    for (Axis& axis : axes) {
      if (axis.stride > bytes + bytes / 8) continue;  // A small gap costs less than a new run.
      bytes += (axis.count - 1) * axis.stride;
      axis.count = 1;
    }
    for (int64_t outer = 0; outer < axes[1].count; ++outer) {
      for (int64_t inner = 0; inner < axes[0].count; ++inner) {
        runs.add(start + outer * axes[1].stride + inner * axes[0].stride, bytes);
      }
    }
  }
  lookahead.add(runs);
}

/// If each value starts within its key or right after it, the bytes that the two take; else 0.
int64_t joint_bytes(const KvView& kv) {
  const PlaneView& keys = kv.keys;
  const PlaneView& values = kv.values;
  const auto offset = static_cast<int64_t>(address_of(values.data) - address_of(keys.data));
  const bool alike = keys.page_stride == values.page_stride &&
                     keys.head_stride == values.head_stride &&
                     keys.slot_stride == values.slot_stride;
  if (!alike || offset < 0 || offset > keys.row_code_bytes()) return 0;
  return std::max(keys.row_code_bytes(), offset + values.row_code_bytes());
}

}  // namespace

void look_ahead_to_head(const KvView& kv, const KeyBlock& block, Lookahead& lookahead) {
  Runs runs;
  for (const Piece& piece : block.pieces()) {
    add_piece(kv.keys, piece, runs);
    if (!kv.latent) add_piece(kv.values, piece, runs);
  }
  lookahead.add(runs);
}

void look_ahead_to_keys(const KvView& kv, const KeyBlock& block, Lookahead& lookahead) {
  add_rows(kv.keys, std::max(kv.keys.row_code_bytes(), joint_bytes(kv)), kv.kv_heads, block,
           lookahead);
}

void look_ahead_to_values(const KvView& kv, const KeyBlock& block, Lookahead& lookahead) {
  if (joint_bytes(kv) == 0)
    add_rows(kv.values, kv.values.row_code_bytes(), kv.kv_heads, block, lookahead);
}

}  // namespace pagedkv::cpu
