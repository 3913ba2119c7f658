#include "instructions.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "allocations.h"
#include "fault.h"
#include "grid.h"
#include "operands.h"
#include "sanitizers.h"

namespace pagedkv::emulator {
namespace {

struct Exchange {
  uint64_t given;
  int source;
  uint64_t taken;
};

template <Shuffle kMode>
void exchange(const Operands& operands) {
  for (int lane = 0; lane < kLanes; ++lane) {
    if (operands[lane] == nullptr) continue;
    auto& own = operand_of<Exchange>(operands, lane);
    if (operands[own.source] == nullptr) thread_fault("a shuffle reads a lane that takes no part");
    own.taken = operand_of<Exchange>(operands, own.source).given;
  }
}

void count_votes(const Operands& operands) {
  uint32_t votes = 0;
  for (void* vote : operands) votes |= vote != nullptr ? *static_cast<uint32_t*>(vote) : 0;
  for (void* vote : operands) {
    if (vote != nullptr) *static_cast<uint32_t*>(vote) = votes;
  }
}

struct Copy {
  void* to;
  const void* from;  // Null for zeros.
  size_t bytes;
};

/// Not a vector: the allocator's bookkeeping would look like a race between blocks.
struct Copies {
  static constexpr int kMost = 512;
  int count;
  int grouped;  // Those in any group come first, and of them those in earlier groups.
  int earlier;
  std::array<Copy, kMost> items;
};
std::array<Copies, kMaxThreads> copies;

void finish_copies(int count) {
  Copies& own = copies[threadIdx.x];
  for (const Copy& copy : std::span(own.items).first(count)) {
    note_write(copy.to, copy.bytes);
    if (copy.from == nullptr) {
      std::memset(copy.to, 0, copy.bytes);
    } else {
      note_read(copy.from, copy.bytes);
      std::memcpy(copy.to, copy.from, copy.bytes);
    }
  }
  unseen([&] { std::shift_left(own.items.begin(), own.items.begin() + own.count, count); });
  own.count -= count;
  own.grouped = std::max(own.grouped - count, 0);
  own.earlier = 0;
}

struct MatrixLoad {
  const std::byte* row;
  uint32_t* to;
  std::array<std::array<const std::byte*, 2>, 4> read;
};

template <bool kTransposed>
void load(const Operands& operands) {
  check_whole(operands);
  std::array<const std::byte*, kLanes> rows;
  for (int lane = 0; lane < kLanes; ++lane) rows[lane] = operand_of<MatrixLoad>(operands, lane).row;
  for (int lane = 0; lane < kLanes; ++lane) {
    auto& own = operand_of<MatrixLoad>(operands, lane);
    for (int matrix = 0; matrix < 4; ++matrix) {
      std::array<uint16_t, 2> pair;
      for (int half = 0; half < 2; ++half) {
        const int across = lane / 4;
        const int along = lane % 4 * 2 + half;
        const std::byte* element = kTransposed ? rows[matrix * 8 + along] + across * 2
                                               : rows[matrix * 8 + across] + along * 2;
        std::memcpy(&pair[half], element, 2);
        own.read[matrix][half] = element;
      }
      own.to[matrix] = std::bit_cast<uint32_t>(pair);
    }
  }
}

}  // namespace

uint64_t shuffle(Shuffle mode, uint32_t mask, uint64_t value, int operand, int width) {
  if (width < 1 || width > kLanes || !std::has_single_bit(static_cast<unsigned>(width))) {
    thread_fault("a shuffle's width is not a power of two up to 32");
  }
  const int lane = own_lane();
  const int first = lane & -width;
  const int step = operand & (kLanes - 1);
  Exchange own{.given = value, .source = lane, .taken = 0};
  switch (mode) {
    case Shuffle::kIndex:
      own.source = first + step % width;
      meet(mask, &exchange<Shuffle::kIndex>, &own);
      break;
    case Shuffle::kUp:
      if (lane - step >= first) own.source = lane - step;
      meet(mask, &exchange<Shuffle::kUp>, &own);
      break;
    case Shuffle::kDown:
      if (lane + step < first + width) own.source = lane + step;
      meet(mask, &exchange<Shuffle::kDown>, &own);
      break;
    case Shuffle::kButterfly:
      if ((lane ^ step) < first + width) own.source = lane ^ step;
      meet(mask, &exchange<Shuffle::kButterfly>, &own);
      break;
  }
  return own.taken;
}

uint32_t ballot(uint32_t mask, bool vote) { return reduce_or(mask, vote ? 1U << own_lane() : 0); }

uint32_t reduce_or(uint32_t mask, uint32_t bits) {
  meet(mask, &count_votes, &bits);
  return bits;
}

void copy_async(void* shared, const void* global, size_t bytes, bool present) {
  if (!is_aligned(shared, bytes) || !is_aligned(global, bytes)) {
    thread_fault("cp.async has a misaligned address");
  }
  if (!is_shared(shared, bytes)) thread_fault("cp.async writes outside shared memory");
  if (present && (is_shared(global, bytes) || !memory().is_global(global, bytes))) {
    thread_fault("cp.async reads outside global memory");
  }
  Copies& own = copies[threadIdx.x];
  if (own.count == Copies::kMost) thread_fault("more copies are under way than can be emulated");
  own.items[own.count++] = {shared, present ? global : nullptr, bytes};
  note_write(shared, bytes);
  std::memset(shared, kGarbage, bytes);
}

void group_copies() {
  Copies& own = copies[threadIdx.x];
  own.earlier = std::exchange(own.grouped, own.count);
}

void wait_for_earlier_groups() { finish_copies(copies[threadIdx.x].earlier); }

void wait_for_copies() { finish_copies(copies[threadIdx.x].count); }

void abandon_copies() {
  Copies& own = copies[threadIdx.x];
  own.count = own.grouped = own.earlier = 0;
}

void load_matrices(uint32_t (&to)[4], const void* shared_row, bool transposed) {
  constexpr size_t kRowBytes = 16;
  if (!is_aligned(shared_row, kRowBytes)) thread_fault("ldmatrix has a misaligned row");
  if (!is_shared(shared_row, kRowBytes)) thread_fault("ldmatrix reads outside shared memory");
  MatrixLoad own;
  own.row = static_cast<const std::byte*>(shared_row);
  own.to = to;
  meet(kWholeWarp, transposed ? &load<true> : &load<false>, &own);
  if (!finds_races()) return;
  for (const auto& pair : own.read) {
    for (const std::byte* element : pair) note_read(element, 2);
  }
}

}  // namespace pagedkv::emulator
