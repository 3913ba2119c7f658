// Runs a kernel: one block at a time, each of its threads on a fiber. A warp goes as far as it can
// before another starts, so a missing barrier shows, and the order reverses from block to block.
#pragma once

#include <vector_types.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

namespace pagedkv::emulator {

inline constexpr int kLanes = 32;
inline constexpr int kMaxThreads = 1024;

extern uint3 threadIdx;
extern uint3 blockIdx;
extern dim3 blockDim;
extern dim3 gridDim;

/// Threads: calls must not overlap.
void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()>& kernel);

// The rest is for the running thread of a kernel.

[[noreturn]] void thread_fault(const char* what);

std::span<std::byte> block_shared_memory();

/// Returns how many threads gave a true `vote`. All must come from the same source `line`.
int block_barrier(int line, bool vote);

void warp_barrier(uint32_t mask);

/// What each lane brought to `meet`, or null if it took no part.
using Operands = std::array<void*, kLanes>;

/// Waits for the lanes of `mask` that have not exited to bring the same `mask` and `instruction`,
/// which then runs once. It does not order memory accesses.
void meet(uint32_t mask, void (*instruction)(const Operands&), void* operand);

}  // namespace pagedkv::emulator
