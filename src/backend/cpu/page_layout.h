// Where a token's row lies within one head of one page. Keys come first and values next to them,
// so that a head is one long run for the memory system.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/format.h"
#include "model/model.h"

namespace pagedkv::cpu {

/// A plane as the CPU arranges it: the `Affine` of each slot if the format has one, then the codes.
/// Rows are cut into units, and the rows of `panel` slots interleave: [slot / panel][unit][slot %
/// panel]. That lets one vector hold a channel of many keys, or, for an integer dot product, one
/// lane hold the same channel of two values.
struct PlaneLayout : Plane {
  int64_t panel = 1;
  int64_t unit_bytes = 0;
  int64_t slot_bytes = 0;    // Of codes.
  int64_t affine_bytes = 0;  // For each slot.
  int64_t codes = 0;         // Bytes from the start of the head.
  int64_t offset = 0;

  [[nodiscard]] bool interleaved() const { return panel > 1; }
  [[nodiscard]] int64_t row_bytes() const { return slot_bytes + affine_bytes; }

  /// Bytes from the start of the head to the first unit of `slot`, and to its `Affine`.
  [[nodiscard]] int64_t at(int64_t slot) const {
    const int64_t lane = slot & (panel - 1);
    return codes + (slot - lane) * slot_bytes + lane * unit_bytes;
  }
  [[nodiscard]] int64_t affine_at(int64_t slot) const { return offset + slot * affine_bytes; }

  /// Between a slot and a row in one piece: its codes, then its `Affine`.
  void put(const std::byte* row, std::byte* head, int64_t slot) const;
  void get(const std::byte* head, int64_t slot, std::byte* row) const;

  /// The same for `count` slots from `first` on, whose rows are `stride` bytes apart.
  void put_rows(std::byte* head, int64_t first, int64_t count, const std::byte* rows,
                int64_t stride) const;
  void get_rows(const std::byte* head, int64_t first, int64_t count, std::byte* rows,
                int64_t stride) const;
};

struct LayerLayout {
  /// `panel`: the keys, or value channels, that the kernels take at once. A power of two.
  LayerLayout(const LayerSpec& layer, int64_t page_size, int64_t panel);

  /// Bytes from the start of a page.
  [[nodiscard]] int64_t head(int64_t kv_head) const {
    return spec->offset + kv_head * spec->head_bytes;
  }

  /// Copies `count` tokens between heads. Unless `count` is 1, both start at slot 0. No other slot
  /// is touched, since another step may be writing it.
  void copy_slots(const std::byte* from, int64_t from_slot, std::byte* to, int64_t to_slot,
                  int64_t count) const;

  const LayerSpec* spec;
  PlaneLayout keys;
  PlaneLayout values;  // In a latent layer, `keys` with a smaller `dim`.
};

}  // namespace pagedkv::cpu
