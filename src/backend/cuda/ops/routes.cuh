// Following a route on the GPU. For each kind of route:
// - `check_lengths` is called by every thread of a CUDA block, and returns whether this thread's
//   share of the lengths is valid. Nothing else is called unless all of them are.
// - `find` gives the source and the destination of one row.
// - `claim_slots` is called by every thread of a block that searches for repeats.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "backend/cuda/ops/params.h"
#include "backend/cuda/ops/reporter.cuh"

namespace pagedkv::cuda {

struct RowEnds {
  RowPlace from;
  RowPlace to;
  bool moves = false;
};

/// Finds slots that are written twice. A block has one bit for each of the `kSlotsPerSearch` slots
/// from `first` on.
struct Claims {
  unsigned* bits;
  int64_t first;

  /// The whole block calls it, with shared memory. It is the `search`th block that searches.
  __device__ __forceinline__ static Claims cleared(unsigned* bits, int64_t search) {
    for (auto i = threadIdx.x; i < kSlotsPerSearch / 32; i += kOperatorThreads) bits[i] = 0;
    __syncthreads();
    return {bits, search * kSlotsPerSearch};
  }

  /// Marks `count` slots, and returns whether none of them was marked before.
  __device__ __forceinline__ bool take(int64_t slot, int64_t count = 1) const {
    const int64_t end = std::min(slot + count - first, int64_t{kSlotsPerSearch});
    unsigned before = 0;
    for (int64_t at = std::max(slot - first, int64_t{0}); at < end; at = (at | 31) + 1) {
      const auto run = static_cast<unsigned>(std::min(end, (at | 31) + 1) - at);
      const unsigned mask = 0xFFFFFFFFU >> (32 - run) << (at & 31);
      before |= atomicOr(&bits[at >> 5], mask) & mask;
    }
    return before == 0;
  }
  [[nodiscard]] __device__ __forceinline__ bool has(int64_t slot) const {
    const int64_t at = slot - first;
    return at >= 0 && at < kSlotsPerSearch && (bits[at >> 5] >> (at & 31) & 1U) != 0;
  }
};

/// Lengths that are not cumulative are summed in this many groups, so that finding a row has to
/// walk only one group.
inline constexpr int kLengthGroups = 32;

template <class AnyRoute>
__device__ __forceinline__ void claim_slots(const AnyRoute& /*route*/, int64_t /*rows*/,
                                            Claims /*claims*/, Reporter /*report*/) {}

__device__ __forceinline__ bool is_within(int64_t index, int64_t count) {
  return index >= 0 && index < count;
}

__device__ __forceinline__ bool check_cumulative(const IndexList& sums, int64_t i,
                                                 Reporter report) {
  const int64_t sum = sums(i);
  if (i == 0) return sum == 0 || report({Fault::Kind::kStart, sums.name, 0, sum});
  const int64_t before = sums(i - 1);
  if (before < 0) return false;  // An earlier entry is at fault.
  return sum >= before || report({Fault::Kind::kDecrease, sums.name, i, sum, before});
}

/// The last of `count` sequences that starts at or before `row`.
template <class Start>
__device__ __forceinline__ int64_t sequence_of(int64_t row, int64_t count, const Start& start) {
  int64_t low = 0;
  while (count - low > 1) {
    const int64_t middle = (low + count) / 2;
    (start(middle) <= row ? low : count) = middle;
  }
  return low;
}

// Slots.

__device__ __forceinline__ RowEnds find(const SlotRoute& route, int64_t row,
                                        const int64_t* /*group_rows*/, Reporter report) {
  const int64_t slot = route.slots(row);
  const int64_t capacity = route.blocks * route.block_size;
  if (slot < 0) return {{kZeroBlock, 0}, {0, row}, !route.storing};
  if (slot >= capacity) {
    report({Fault::Kind::kSlot, route.slots.name, row, slot, capacity});
    return {};
  }
  const RowPlace place{slot / route.block_size, slot % route.block_size};
  return route.storing ? RowEnds{{0, row}, place, true} : RowEnds{place, {0, row}, true};
}

__device__ __forceinline__ void claim_slots(const SlotRoute& route, int64_t rows, Claims claims,
                                            Reporter report) {
  // One block reads every slot. Loading them one by one could take longer than the move itself.
  constexpr int kAhead = 8;
  for (int64_t first = threadIdx.x; first < rows; first += kAhead * kOperatorThreads) {
    int64_t slots[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int64_t row = first + i * kOperatorThreads;
      slots[i] = row < rows ? route.slots(row) : -1;
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (is_within(slots[i], route.blocks * route.block_size) && !claims.take(slots[i])) {
        report(
            {Fault::Kind::kRepeatedSlot, route.slots.name, first + i * kOperatorThreads, slots[i]});
      }
    }
  }
}

// Pairs.

__device__ __forceinline__ RowEnds find(const PairRoute& route, int64_t row,
                                        const int64_t* /*group_rows*/, Reporter report) {
  const int64_t from = route.pairs(row, 0);
  const int64_t to = route.pairs(row, 1);
  if (!is_within(from, route.source_blocks)) {
    report({Fault::Kind::kSource, route.pairs.name, row, from, route.source_blocks});
    return {};
  }
  if (!is_within(to, route.destination_blocks)) {
    report({Fault::Kind::kDestination, route.pairs.name, row, to, route.destination_blocks});
    return {};
  }
  return {{from, 0}, {to, 0}, !route.within || from != to};
}

__device__ __forceinline__ void claim_slots(const PairRoute& route, int64_t rows, Claims claims,
                                            Reporter report) {
  for (int64_t row = threadIdx.x; row < rows; row += kOperatorThreads) {
    const int64_t to = route.pairs(row, 1);
    if (is_within(to, route.destination_blocks) && !claims.take(to)) {
      report({Fault::Kind::kRepeatedDestination, route.pairs.name, row, to});
    }
  }
  if (!route.within) return;
  __syncthreads();
  for (int64_t row = threadIdx.x; row < rows; row += kOperatorThreads) {
    const int64_t from = route.pairs(row, 0);
    if (is_within(from, route.source_blocks) && from != route.pairs(row, 1) && claims.has(from)) {
      report({Fault::Kind::kSourceWritten, route.pairs.name, row, from});
    }
  }
}

// Tables.

__device__ __forceinline__ int64_t group_size(const TableRoute& route) {
  return (route.tables.shape[0] + kLengthGroups - 1) / kLengthGroups;
}

__device__ __forceinline__ bool check_lengths(const TableRoute& route, int64_t* group_rows,
                                              Reporter report) {
  const int64_t count = route.tables.shape[0];
  const auto check_count = [&](const IndexList& counts, int64_t i) {
    return counts(i) >= 0 || report({Fault::Kind::kNegative, counts.name, i, counts(i)});
  };
  for (int64_t i = threadIdx.x; i <= count; i += kOperatorThreads) {
    if (route.cumulative && !check_cumulative(route.lengths, i, report)) return false;
    if (i == count) break;
    if (!route.cumulative && !check_count(route.lengths, i)) return false;
    if (!check_count(route.offsets, i)) return false;
  }
  if (!route.cumulative && threadIdx.x < kLengthGroups) {
    const int64_t first = threadIdx.x * group_size(route);
    int64_t sum = 0;  // It stops at `route.rows`, so that it cannot overflow.
    for (int64_t i = first; i < std::min(first + group_size(route), count); ++i) {
      sum += std::min(std::max(route.lengths(i), int64_t{0}), route.rows - sum);
    }
    group_rows[threadIdx.x] = sum;
  }
  return true;
}

__device__ __forceinline__ RowEnds find(const TableRoute& route, int64_t row,
                                        const int64_t* group_rows, Reporter /*report*/) {
  int64_t sequence = 0;
  int64_t position = row;
  if (route.cumulative) {
    if (row >= route.lengths(route.tables.shape[0])) return {};
    sequence = sequence_of(row, route.tables.shape[0], route.lengths);
    position -= route.lengths(sequence);
  } else {
    int group = 0;
    while (group < kLengthGroups && position >= group_rows[group]) position -= group_rows[group++];
    if (group == kLengthGroups) return {};
    sequence = group * group_size(route);
    while (position >= route.lengths(sequence)) position -= route.lengths(sequence++);
  }
  const int64_t columns = route.tables.shape[1];
  const int64_t column =
      std::min(route.offsets(sequence) / route.block_size, columns) + position / route.block_size;
  const int64_t block = column < columns ? route.tables(sequence, column) : kZeroBlock;
  return {{is_within(block, route.blocks) ? block : kZeroBlock, position % route.block_size},
          {0, row},
          true};
}

// Requests.

__device__ __forceinline__ bool check_request(const Requests& requests, int64_t i,
                                              Reporter report) {
  const IndexList& cached = requests.cached;
  const IndexList& all = requests.all;
  if (!check_cumulative(cached, i, report) || !check_cumulative(all, i, report)) return false;
  if (i > 0) {
    const int64_t old = cached(i) - cached(i - 1);
    const int64_t length = all(i) - all(i - 1);
    if (length < old) return report({Fault::Kind::kFewerThanCached, all.name, i - 1, length, old});
    const int64_t limited = requests.longest_is_of_new ? length - old : length;
    if (limited > requests.longest) {
      return report(
          {Fault::Kind::kLongest, requests.longest_name, i - 1, limited, requests.longest});
    }
  }
  if (i < requests.count) return true;
  if (requests.cached_rows >= 0 && cached(i) != requests.cached_rows) {
    return report({Fault::Kind::kCachedRows, cached.name, i, cached(i), requests.cached_rows});
  }
  if (requests.new_rows >= 0 && all(i) - cached(i) != requests.new_rows) {
    return report({Fault::Kind::kNewRows, all.name, i, all(i) - cached(i), requests.new_rows});
  }
  return true;
}

template <class AnyRoute>
__device__ __forceinline__ bool check_lengths(const AnyRoute& route, int64_t* /*group_rows*/,
                                              Reporter report) {
  if constexpr (requires { route.requests; }) {
    for (int64_t i = threadIdx.x; i <= route.requests.count; i += kOperatorThreads) {
      if (!check_request(route.requests, i, report)) return false;
    }
  }
  return true;
}

__device__ __forceinline__ int64_t first_row(const Requests& requests, int64_t i) {
  return requests.moves_new ? requests.all(i) - requests.cached(i) : requests.cached(i);
}

__device__ __forceinline__ int64_t first_position(const Requests& requests, int64_t i) {
  return requests.moves_new ? requests.cached(i + 1) - requests.cached(i) : 0;
}

struct RequestToken {
  int64_t request;
  int64_t position;
};

__device__ __forceinline__ RequestToken token_of(const Requests& requests, int64_t row) {
  const int64_t i =
      sequence_of(row, requests.count, [&](int64_t j) { return first_row(requests, j); });
  return {i, first_position(requests, i) + (row - first_row(requests, i))};
}

__device__ __forceinline__ RowEnds find(const PlaneRoute& route, int64_t row,
                                        const int64_t* /*group_rows*/, Reporter /*report*/) {
  const auto [request, position] = token_of(route.requests, row);
  return {{0, row},
          {request * route.blocks_apart + position / route.block_size, position % route.block_size},
          true};
}

/// The block of this pool that holds `token`, or -1.
__device__ __forceinline__ int64_t block_of(const PoolRoute& route, RequestToken token,
                                            Reporter report) {
  const IndexList& table = route.table;
  const int64_t column = token.position / route.block_size;
  if (column >= table.shape[1]) {
    report(
        {Fault::Kind::kColumn, table.name, token.request, token.position, table.shape[1], column});
    return -1;
  }
  const int64_t entry = table(token.request, column);
  const int64_t block = (entry & INT32_MAX) + route.layer_in_pool;
  const bool here = (entry < 0) == route.secondary;
  if (here && block < route.blocks) return block;
  if (here || route.alone) {
    report({entry < 0 ? Fault::Kind::kSecondaryBlock : Fault::Kind::kPrimaryBlock, table.name,
            token.request, block, here ? route.blocks : 0, column});
  }
  return -1;
}

__device__ __forceinline__ RowEnds find(const PoolRoute& route, int64_t row,
                                        const int64_t* /*group_rows*/, Reporter report) {
  const RequestToken token = token_of(route.requests, row);
  const RowPlace place{block_of(route, token, report), token.position % route.block_size};
  if (place.block < 0) return {};
  return route.requests.moves_new ? RowEnds{{0, row}, place, true} : RowEnds{place, {0, row}, true};
}

/// Claims a request's tokens a block at a time. Its first and last blocks are found from the
/// request; each one between is full, and so holds exactly one row that is a multiple of its size.
__device__ __forceinline__ void claim_slots(const PoolRoute& route, int64_t rows, Claims claims,
                                            Reporter report) {
  const Requests& requests = route.requests;
  const int64_t size = route.block_size;
  const int64_t ends = 2 * requests.count;
  for (int64_t i = threadIdx.x; i < ends + (rows - 1) / size + 1; i += kOperatorThreads) {
    RequestToken token = i < ends ? RequestToken{i / 2, 0} : token_of(requests, (i - ends) * size);
    const int64_t count =
        first_row(requests, token.request + 1) - first_row(requests, token.request);
    if (count == 0) continue;
    const int64_t first = first_position(requests, token.request);
    const int64_t last = first + count - 1;
    if (i < ends) token.position = i % 2 == 0 ? first : last;
    const int64_t start = token.position - token.position % size;
    const bool is_first = start <= first;
    const bool is_last = last - start < size;
    if (i < ends ? i % 2 == 1 && is_first : is_first || is_last) continue;
    const int64_t block = block_of(route, token, {nullptr, nullptr});
    const int64_t low = is_first ? first - start : 0;
    const int64_t high = is_last ? last - start + 1 : size;
    if (block >= 0 && !claims.take(block * size + low, high - low)) {
      report({Fault::Kind::kSharedSlot, route.table.name, token.request, 0, 0, start / size});
    }
  }
}

}  // namespace pagedkv::cuda
