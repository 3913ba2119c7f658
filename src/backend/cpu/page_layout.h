// How the CPU arranges a layer in a cache's pages, and copies rows into, out of and between them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cpu/kernel_set.h"
#include "backend/kv_view.h"
#include "model/model.h"
#include "plan/plan.h"

namespace pagedkv::cpu {

/// Narrower vectors with transposed keys beat wider ones whose panel does not fit in a page.
const KernelSet& kernels_for_pages(int64_t page_size);

/// `view_in_pages`, with rows interleaved wherever the sizes allow it. One vector then holds a
/// channel of many keys, and for an integer dot product one lane holds the same channel of two
/// values. The functions below take such views.
KvView arrange_in_pages(const LayerSpec& layer, int64_t page_size, const KernelSet& kernels,
                        std::byte* memory);

/// Between a slot of a `head` of the plane and a row in one piece: its codes, then its `Affine`.
void put_row(const PlaneView& plane, const std::byte* row, std::byte* head, int64_t slot);
void get_row(const PlaneView& plane, const std::byte* head, int64_t slot, std::byte* row);

/// The same for `count` slots from `first` on, whose rows are `stride` bytes apart.
void put_rows(const PlaneView& plane, std::byte* head, int64_t first, int64_t count,
              const std::byte* rows, int64_t stride);
void get_rows(const PlaneView& plane, const std::byte* head, int64_t first, int64_t count,
              std::byte* rows, int64_t stride);

/// Copies `count` tokens of every head. Unless `count` is 1, both sides start at slot 0. No other
/// slot is touched, since another step may be writing it.
void copy_slots(const KvView& kv, Slot from, Slot to, int64_t count);

}  // namespace pagedkv::cpu
