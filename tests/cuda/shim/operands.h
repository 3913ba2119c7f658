// What the implementations of the warp-wide instructions share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "grid.h"

namespace pagedkv::emulator {

inline constexpr uint32_t kWholeWarp = 0xFFFFFFFF;

inline int own_lane() { return static_cast<int>(threadIdx.x % kLanes); }

template <class T>
T& operand_of(const Operands& operands, int lane) {
  return *static_cast<T*>(operands[lane]);
}

inline void check_whole(const Operands& operands) {
  if (std::ranges::count(operands, nullptr) > 0) {
    thread_fault("mma and ldmatrix need all 32 lanes of the warp");
  }
}

inline bool is_aligned(const void* address, size_t bytes) {
  return (reinterpret_cast<uintptr_t>(address) & (bytes - 1)) == 0;
}

inline bool is_shared(const void* address, size_t bytes) {
  const std::span shared = block_shared_memory();
  const size_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared.data());
  return offset < shared.size() && bytes <= shared.size() - offset;
}

}  // namespace pagedkv::emulator
