// Warp-wide and asynchronous instructions, as the PTX manual defines them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pagedkv::emulator {

enum class Shuffle : uint8_t { kIndex, kUp, kDown, kButterfly };

uint64_t shuffle(Shuffle mode, uint32_t mask, uint64_t value, int operand, int width);
uint32_t ballot(uint32_t mask, bool vote);
uint32_t reduce_or(uint32_t mask, uint32_t bits);

void copy_async(void* shared, const void* global, size_t bytes, bool present);
void group_copies();
void wait_for_earlier_groups();
void wait_for_copies();

/// Forgets the copies that a thread never waited for.
void abandon_copies();

void load_matrices(uint32_t (&to)[4], const void* shared_row, bool transposed);
void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, bool bfloat);

/// It reads `a` and `b`, and writes `sums`, only when the warp waits for it.
void start_product(float (*sums)[4], const uint32_t (&a)[4], const void* b, bool adds,
                   bool transposed, bool bfloat);
void group_products();
void wait_for_products(bool last_group_too);

}  // namespace pagedkv::emulator
