#include "backend/cpu/page_layout.h"

#include <cstring>
#include <utility>

#include "backend/cpu/attention/task.h"

namespace pagedkv::cpu {
namespace {

// An integer dot product takes two neighbours along the inner dimension.
constexpr int64_t kPair = 2;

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
  if (bytes == 16) return copy_units<16>(from, from_stride, to, to_stride, count);
  if (bytes == 32) return copy_units<32>(from, from_stride, to, to_stride, count);
  if (bytes == 64) return copy_units<64>(from, from_stride, to, to_stride, count);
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

/// Calls `squares(slot, slots, transpose)` for each aligned run of slots whose codes can move as
/// whole squares, and `single(slot)` for the other slots.
template <class Squares, class Single>
void for_each_square(const PlaneView& plane, int64_t first, int64_t count, const Squares& squares,
                     const Single& single) {
  const auto run = [&]<class Vector, int64_t kLanes>() {
    const bool square = plane.panel >= kLanes && plane.slot_stride % kVectorBytes == 0;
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

/// Calls `action(in_head, in_row)` for each part of a row that lies apart, with the bytes from the
/// first part to it. A part has `slot_stride` bytes.
template <class Action>
void for_each_part(const PlaneView& plane, const Action& action) {
  const int64_t bytes = plane.row_code_bytes();
  for (int64_t in_head = 0, in_row = 0; in_row < bytes; in_row += plane.slot_stride) {
    action(in_head, in_row);
    in_head += plane.unit_stride;
  }
}

void copy_plane(const PlaneView& plane, const std::byte* from, int64_t from_slot, std::byte* to,
                int64_t to_slot, int64_t count) {
  if (is_integer(plane.format)) {
    std::memcpy(to + plane.affine_at(to_slot), from + plane.affine_at(from_slot),
                count * sizeof(Affine));
  }
  const int64_t whole = count & -plane.panel;
  const int64_t stride = plane.panel * plane.unit_bytes;
  for_each_part(plane, [&](int64_t part, int64_t /*in_row*/) {
    std::memcpy(to + part + plane.codes_at(to_slot), from + part + plane.codes_at(from_slot),
                whole * plane.slot_stride);
    if (whole == count) return;
    copy_units((count - whole) * plane.unit_bytes, from + part + plane.codes_at(from_slot + whole),
               stride, to + part + plane.codes_at(to_slot + whole), stride,
               plane.slot_stride / plane.unit_bytes);
  });
}

/// Calls `copy(unit_bytes, in_head, head_stride, in_row, count)` for each series of a row's units.
/// They lie side by side in a row that is in one piece.
template <class Copy>
void for_each_series(const PlaneView& plane, const Copy& copy) {
  const int64_t unit = plane.unit_bytes;
  if (!plane.interleaved())
    return copy(unit, 0, plane.unit_stride, 0, plane.row_code_bytes() / unit);
  const int64_t count = plane.slot_stride / unit;
  for_each_part(plane, [&](int64_t in_head, int64_t in_row) {
    copy(unit, in_head, plane.panel * unit, in_row, count);
  });
}

void put_affine(const PlaneView& plane, const std::byte* row, std::byte* head, int64_t slot) {
  if (!is_integer(plane.format)) return;
  std::memcpy(head + plane.affine_at(slot), row + plane.row_code_bytes(), sizeof(Affine));
}

void get_affine(const PlaneView& plane, const std::byte* head, int64_t slot, std::byte* row) {
  if (!is_integer(plane.format)) return;
  std::memcpy(row + plane.row_code_bytes(), head + plane.affine_at(slot), sizeof(Affine));
}

}  // namespace

const KernelSet& kernels_for_pages(int64_t page_size) {
  return page_size % 32 == 16 ? choose_kernel_set(16) : choose_kernel_set();
}

KvView arrange_in_pages(const LayerSpec& layer, int64_t page_size, const KernelSet& kernels,
                        std::byte* memory) {
  const int64_t panel = kernels.attention.panel;
  KvView kv = view_in_pages(layer, page_size, memory);
  if (kv.latent) return kv;  // A latent key is also a value, and float values are rows.
  PlaneView& keys = kv.keys;
  if (page_size % panel == 0 && (!is_integer(keys.format) || keys.dim % (2 * kPair) == 0)) {
    keys.panel = panel;
    keys.unit_bytes = is_integer(keys.format) ? kPair : code_bytes(keys.format, 1);
  }
  PlaneView& values = kv.values;
  if (is_integer(values.format) && page_size % kPair == 0 && values.dim % panel == 0) {
    values.panel = kPair;
    values.unit_bytes = 1;
  }
  // A tile then reads its channels of all the values in one run, and not a little of each row.
  const bool floats = !is_integer(values.format) && keys.interleaved() && values.dim % panel == 0;
  if (floats || values.interleaved()) {
    values.slot_stride = code_bytes(values.format, panel);
    values.unit_stride = page_size * values.slot_stride;
    if (!values.interleaved()) values.unit_bytes = values.slot_stride;
  }
  return kv;
}

void put_row(const PlaneView& plane, const std::byte* row, std::byte* head, int64_t slot) {
  std::byte* codes = head + plane.codes_at(slot);
  for_each_series(plane,
                  [&](int64_t unit, int64_t at, int64_t stride, int64_t in_row, int64_t count) {
                    copy_units(unit, row + in_row, unit, codes + at, stride, count);
                  });
  put_affine(plane, row, head, slot);
}

void get_row(const PlaneView& plane, const std::byte* head, int64_t slot, std::byte* row) {
  const std::byte* codes = head + plane.codes_at(slot);
  for_each_series(plane,
                  [&](int64_t unit, int64_t at, int64_t stride, int64_t in_row, int64_t count) {
                    copy_units(unit, codes + at, stride, row + in_row, unit, count);
                  });
  get_affine(plane, head, slot, row);
}

void put_rows(const PlaneView& plane, std::byte* head, int64_t first, int64_t count,
              const std::byte* rows, int64_t stride) {
  const auto row = [&](int64_t slot) { return rows + (slot - first) * stride; };
  const auto squares = [&](int64_t slot, int64_t slots, const auto& transposed_copy) {
    for (int64_t i = 0; i < plane.slot_stride; i += kVectorBytes) {
      transposed_copy(row(slot) + i, stride, head + plane.codes_at(slot) + i * plane.panel,
                      plane.panel * plane.unit_bytes);
    }
    for (int64_t i = slot; i < slot + slots; ++i) put_affine(plane, row(i), head, i);
  };
  for_each_square(plane, first, count, squares,
                  [&](int64_t slot) { put_row(plane, row(slot), head, slot); });
}

void get_rows(const PlaneView& plane, const std::byte* head, int64_t first, int64_t count,
              std::byte* rows, int64_t stride) {
  const auto row = [&](int64_t slot) { return rows + (slot - first) * stride; };
  const auto squares = [&](int64_t slot, int64_t slots, const auto& transposed_copy) {
    for (int64_t i = 0; i < plane.slot_stride; i += kVectorBytes) {
      transposed_copy(head + plane.codes_at(slot) + i * plane.panel, plane.panel * plane.unit_bytes,
                      row(slot) + i, stride);
    }
    for (int64_t i = slot; i < slot + slots; ++i) get_affine(plane, head, i, row(i));
  };
  for_each_square(plane, first, count, squares,
                  [&](int64_t slot) { get_row(plane, head, slot, row(slot)); });
}

void copy_slots(const KvView& kv, Slot from, Slot to, int64_t count) {
  for (int64_t head = 0; head < kv.kv_heads; ++head) {
    const auto copy = [&](const PlaneView& plane) {
      copy_plane(plane, plane.head(from.page, head), from.index, plane.head(to.page, head),
                 to.index, count);
    };
    copy(kv.keys);
    if (!kv.latent) copy(kv.values);
  }
}

}  // namespace pagedkv::cpu
