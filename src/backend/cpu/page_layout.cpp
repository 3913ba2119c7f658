#include "backend/cpu/page_layout.h"

#include <cstring>
#include <utility>

namespace pagedkv::cpu {
namespace {

// An integer dot product takes two neighbours along the inner dimension.
constexpr int64_t kPair = 2;

PlaneLayout in_rows(const Plane& plane, int64_t offset, int64_t page_size) {
  const int64_t bytes = code_bytes(plane.format, plane.dim);
  const int64_t affine = row_bytes(plane.format, plane.dim) - bytes;
  return {plane, 1, bytes, bytes, affine, offset + page_size * affine, offset};
}

PlaneLayout arrange_keys(const LayerSpec& layer, int64_t page_size, int64_t panel) {
  PlaneLayout keys = in_rows(layer.keys, 0, page_size);
  const bool integer = is_integer(keys.format);
  // A latent key is also a value, and values are rows.
  if (layer.latent || page_size % panel != 0 || (integer && keys.dim % (2 * kPair) != 0)) {
    return keys;
  }
  keys.panel = panel;
  keys.unit_bytes = integer ? kPair : code_bytes(keys.format, 1);
  return keys;
}

PlaneLayout arrange_values(const LayerSpec& layer, int64_t page_size, int64_t panel) {
  PlaneLayout values =
      in_rows(layer.latent ? layer.keys : layer.values, layer.values_offset, page_size);
  values.dim = layer.values.dim;
  if (!layer.latent && is_integer(values.format) && page_size % kPair == 0 &&
      values.dim % panel == 0) {
    values.panel = kPair;
    values.unit_bytes = 1;
  }
  return values;
}

template <int64_t kBytes>
void copy_units(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride,
                int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride, from + i * from_stride, kBytes);
  }
}

/// `count` units of `bytes`. Small ones get a loop that the compiler knows their size in.
void copy_units(int64_t bytes, const std::byte* from, int64_t from_stride, std::byte* to,
                int64_t to_stride, int64_t count) {
  if (bytes == 1) return copy_units<1>(from, from_stride, to, to_stride, count);
  if (bytes == 2) return copy_units<2>(from, from_stride, to, to_stride, count);
  if (bytes == 4) return copy_units<4>(from, from_stride, to, to_stride, count);
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride, from + i * from_stride, bytes);
  }
}

// The vector that every CPU has is enough to keep up with memory.
constexpr int64_t kVectorBytes = 16;
using Vector8 = uint8_t __attribute__((vector_size(kVectorBytes)));
using Vector16 = uint16_t __attribute__((vector_size(kVectorBytes)));
using Vector32 = uint32_t __attribute__((vector_size(kVectorBytes)));

/// Transposes a square of as many rows as a vector has lanes.
template <class Vector, size_t... kLane>
void transpose(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride,
               std::index_sequence<kLane...> /*lanes*/) {
  constexpr size_t kLanes = sizeof...(kLane);
  constexpr size_t kHalf = kLanes / 2;
  Vector rows[kLanes];
  (std::memcpy(&rows[kLane], from + kLane * from_stride, kVectorBytes), ...);
#pragma GCC unroll 4
  for (size_t done = 1; done < kLanes; done *= 2) {
    const Vector old[] = {rows[kLane]...};
#pragma GCC unroll 8
    for (size_t i = 0; i < kHalf; ++i) {
      const Vector a = old[i];
      const Vector b = old[i + kHalf];
      rows[2 * i] = __builtin_shufflevector(a, b, (kLane / 2 + kLane % 2 * kLanes)...);
      rows[2 * i + 1] = __builtin_shufflevector(a, b, (kHalf + kLane / 2 + kLane % 2 * kLanes)...);
    }
  }
  (std::memcpy(to + kLane * to_stride, &rows[kLane], kVectorBytes), ...);
}

/// Calls `squares(slot, slots, transpose)` for each aligned bunch of slots whose codes can move as
/// whole squares, and `single(slot)` for the other slots.
template <class Squares, class Single>
void for_each_bunch(const PlaneLayout& plane, int64_t first, int64_t count, const Squares& squares,
                    const Single& single) {
  const auto run = [&]<class Vector, int64_t kLanes>() {
    const bool square = plane.panel >= kLanes && plane.slot_bytes % kVectorBytes == 0;
    for (int64_t slot = first; slot < first + count;) {
      if (square && slot % kLanes == 0 && slot + kLanes <= first + count) {
        squares(slot, kLanes, [](auto... where) {
          transpose<Vector>(where..., std::make_index_sequence<kLanes>());
        });
        slot += kLanes;
      } else {
        single(slot++);
      }
    }
  };
  if (plane.unit_bytes == 1) return run.template operator()<Vector8, 16>();
  if (plane.unit_bytes == 2) return run.template operator()<Vector16, 8>();
  run.template operator()<Vector32, 4>();  // Any other size of unit has a panel of 1.
}

void copy_plane(const PlaneLayout& plane, const std::byte* from, int64_t from_slot, std::byte* to,
                int64_t to_slot, int64_t count) {
  std::memcpy(to + plane.affine_at(to_slot), from + plane.affine_at(from_slot),
              count * plane.affine_bytes);
  const int64_t whole = count & -plane.panel;
  std::memcpy(to + plane.at(to_slot), from + plane.at(from_slot), whole * plane.slot_bytes);
  if (whole == count) return;
  const int64_t stride = plane.panel * plane.unit_bytes;
  copy_units((count - whole) * plane.unit_bytes, from + plane.at(from_slot + whole), stride,
             to + plane.at(to_slot + whole), stride, plane.slot_bytes / plane.unit_bytes);
}

}  // namespace

void PlaneLayout::put(const std::byte* row, std::byte* head, int64_t slot) const {
  copy_units(unit_bytes, row, unit_bytes, head + at(slot), panel * unit_bytes,
             slot_bytes / unit_bytes);
  if (affine_bytes > 0) std::memcpy(head + affine_at(slot), row + slot_bytes, sizeof(Affine));
}

void PlaneLayout::get(const std::byte* head, int64_t slot, std::byte* row) const {
  copy_units(unit_bytes, head + at(slot), panel * unit_bytes, row, unit_bytes,
             slot_bytes / unit_bytes);
  if (affine_bytes > 0) std::memcpy(row + slot_bytes, head + affine_at(slot), sizeof(Affine));
}

void PlaneLayout::put_rows(std::byte* head, int64_t first, int64_t count, const std::byte* rows,
                           int64_t stride) const {
  const auto row = [&](int64_t slot) { return rows + (slot - first) * stride; };
  const auto squares = [&](int64_t slot, int64_t slots, const auto& turn) {
    for (int64_t i = 0; i < slot_bytes; i += kVectorBytes) {
      turn(row(slot) + i, stride, head + at(slot) + i * panel, panel * unit_bytes);
    }
    for (int64_t i = slot; i < slot + slots && affine_bytes > 0; ++i) {
      std::memcpy(head + affine_at(i), row(i) + slot_bytes, sizeof(Affine));
    }
  };
  for_each_bunch(*this, first, count, squares, [&](int64_t slot) { put(row(slot), head, slot); });
}

void PlaneLayout::get_rows(const std::byte* head, int64_t first, int64_t count, std::byte* rows,
                           int64_t stride) const {
  const auto row = [&](int64_t slot) { return rows + (slot - first) * stride; };
  const auto squares = [&](int64_t slot, int64_t slots, const auto& turn) {
    for (int64_t i = 0; i < slot_bytes; i += kVectorBytes) {
      turn(head + at(slot) + i * panel, panel * unit_bytes, row(slot) + i, stride);
    }
    for (int64_t i = slot; i < slot + slots && affine_bytes > 0; ++i) {
      std::memcpy(row(i) + slot_bytes, head + affine_at(i), sizeof(Affine));
    }
  };
  for_each_bunch(*this, first, count, squares, [&](int64_t slot) { get(head, slot, row(slot)); });
}

LayerLayout::LayerLayout(const LayerSpec& layer, int64_t page_size, int64_t panel)
    : spec(&layer),
      keys(arrange_keys(layer, page_size, panel)),
      values(arrange_values(layer, page_size, panel)) {}

void LayerLayout::copy_slots(const std::byte* from, int64_t from_slot, std::byte* to,
                             int64_t to_slot, int64_t count) const {
  copy_plane(keys, from, from_slot, to, to_slot, count);
  if (!spec->latent) copy_plane(values, from, from_slot, to, to_slot, count);
}

}  // namespace pagedkv::cpu
