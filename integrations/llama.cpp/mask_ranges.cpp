#include "mask_ranges.h"

#include <algorithm>
#include <cstddef>
#include <span>

namespace pagedkv::llama {
namespace {

// The bits of float16 values.
constexpr uint16_t kMinusInfinity = 0xFC00;
constexpr uint16_t kMinusZero = 0x8000;

template <class Element>
std::span<const Element> row_of(const ggml_tensor& tensor, size_t offset) {
  const std::byte* row = static_cast<const std::byte*>(tensor.data) + offset;
  return {reinterpret_cast<const Element*>(row), static_cast<size_t>(tensor.ne[0])};
}

int64_t end_of_run(std::span<const uint16_t> row, int64_t start) {
  constexpr int64_t kStride = 32;  // The compiler compares these as vectors.
  const uint16_t value = row[start];
  int64_t stop = start;
  for (; stop + kStride <= std::ssize(row); stop += kStride) {
    uint16_t differences = 0;
    for (int64_t i = 0; i < kStride; ++i) differences |= row[stop + i] ^ value;
    if (differences != 0) break;
  }
  while (stop < std::ssize(row) && row[stop] == value) ++stop;
  return stop;
}

void append(Ranges& ranges, Range range) {
  if (!ranges.empty() && ranges.back().stop == range.start) {
    ranges.back().stop = range.stop;
  } else {
    ranges.push_back(range);
  }
}

std::optional<Ranges> visible_columns(std::span<const uint16_t> row) {
  Ranges columns;
  for (int64_t start = 0; start < std::ssize(row);) {
    const int64_t stop = end_of_run(row, start);
    if (row[start] == 0 || row[start] == kMinusZero) {
      append(columns, {start, stop});
    } else if (row[start] != kMinusInfinity) {
      return std::nullopt;
    }
    start = stop;
  }
  return columns;
}

/// One stream's row of `kv_rows`, which gives the cell of each column of the mask.
class CellList {
 public:
  explicit CellList(std::span<const int32_t> cells) : cells_(cells), run_stops_(cells.size()) {
    for (int64_t column = std::ssize(cells) - 1; column >= 0; --column) {
      const bool goes_on = column + 1 < std::ssize(cells) && cells[column] >= 0 &&
                           cells[column + 1] == int64_t{cells[column]} + 1;
      run_stops_[column] = goes_on ? run_stops_[column + 1] : column + 1;
    }
  }

  [[nodiscard]] std::optional<Ranges> cells_of(const Ranges& columns) const {
    Ranges runs;
    for (const Range range : columns) {
      for (int64_t column = range.start; column < range.stop; column = run_stops_[column]) {
        const int64_t count = std::min(run_stops_[column], range.stop) - column;
        // A negative cell is padding.
        if (cells_[column] >= 0) runs.push_back({cells_[column], cells_[column] + count});
      }
    }
    std::ranges::sort(runs, {}, &Range::start);
    Ranges cells;
    for (const Range run : runs) {
      if (!cells.empty() && run.start < cells.back().stop) return std::nullopt;
      append(cells, run);
    }
    return cells;
  }

 private:
  std::span<const int32_t> cells_;
  std::vector<int64_t> run_stops_;  // For each column: where its run of consecutive cells ends.
};

}  // namespace

std::optional<std::vector<Ranges>> visible_cells(const ggml_tensor& mask,
                                                 const ggml_tensor* kv_rows, int64_t stream,
                                                 int64_t tokens) {
  std::optional<CellList> list;
  if (kv_rows != nullptr) list.emplace(row_of<int32_t>(*kv_rows, stream * kv_rows->nb[1]));
  std::vector<Ranges> cells;
  for (int64_t token = 0; token < tokens; ++token) {
    std::optional<Ranges> seen = visible_columns(
        row_of<uint16_t>(mask, stream % mask.ne[3] * mask.nb[3] + token * mask.nb[1]));
    if (seen && list) seen = list->cells_of(*seen);
    if (!seen) return std::nullopt;
    cells.push_back(*std::move(seen));
  }
  return cells;
}

}  // namespace pagedkv::llama
