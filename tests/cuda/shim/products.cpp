// The tensor cores: mma, and wgmma, which runs only when a warp waits for it.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "emulator.h"
#include "instructions.h"
#include "operands.h"
#include "sanitizers.h"

namespace pagedkv::emulator {
namespace {

int64_t products = 0;

const std::array<float, 1 << 16> kHalves = [] {
  std::array<float, 1 << 16> values{};
  for (int bits = 0; bits < 1 << 15; ++bits) {
    const int exponent = bits >> 10;
    const auto fraction = static_cast<float>(bits & 1023);
    float value = std::ldexp(exponent == 0 ? 2 * fraction : 1024 + fraction, exponent - 25);
    if (exponent == 31) value = fraction == 0 ? INFINITY : NAN;
    values[bits] = value;
    values[bits | 1 << 15] = -value;
  }
  return values;
}();

float widen(uint32_t pair, int half, bool bfloat) {
  const uint32_t bits = pair >> 16 * half & 0xFFFF;
  return bfloat ? std::bit_cast<float>(bits << 16) : kHalves[bits];
}

using Left = float[16][16];
using Right = float[16][8];

/// Adds a row of `a` x `b` to `sums` as an H100 does (Khattak and Mikaitis, "Accurate Models of
/// NVIDIA Tensor Cores"). It cuts every term off two bits below the last bit of the largest, and
/// then cuts off their sum. Nothing is rounded, so long sums drift towards zero.
void add_row(const float (&a)[16], const Right& b, float (&sums)[8]) {
  float terms[17][8];
  float largest[8];
  float plain[8];
  for (int n = 0; n < 8; ++n) largest[n] = std::abs(plain[n] = terms[16][n] = sums[n]);
  for (int k = 0; k < 16; ++k) {
    for (int n = 0; n < 8; ++n) {
      terms[k][n] = a[k] * b[k][n];
      plain[n] += terms[k][n];
      largest[n] = std::max(largest[n], std::abs(terms[k][n]));
    }
  }
  float per_unit[8];
  for (int n = 0; n < 8; ++n) {
    const float power = std::bit_cast<float>(std::bit_cast<uint32_t>(largest[n]) & 0x7F800000);
    per_unit[n] = 0x1p25F / power;
    if (std::isfinite(plain[n]) && std::isfinite(per_unit[n])) continue;
    // Sums that are tiny or not finite stay as they are.
    per_unit[n] = 0;
    for (auto& term : terms) term[n] = 0;
  }
  int32_t units[8] = {};
  for (const auto& term : terms) {
    for (int n = 0; n < 8; ++n) units[n] += static_cast<int32_t>(term[n] * per_unit[n]);
  }
  for (int n = 0; n < 8; ++n) {
    constexpr uint64_t kFloatBits = ~uint64_t{0} << (53 - 24);
    const auto cut = std::bit_cast<uint64_t>(static_cast<double>(units[n])) & kFloatBits;
    sums[n] =
        per_unit[n] == 0 ? plain[n] : static_cast<float>(std::bit_cast<double>(cut)) / per_unit[n];
  }
}

/// A lane's share of the 16 x 16 matrix `a`, and of one or more 16 x 8 matrices of sums.
struct Fragments {
  float (*sums)[4];
  const uint32_t* a;
  bool bfloat;
  std::array<uint32_t, 2> b{};  // For mma.
  // The rest is for wgmma.
  const std::byte* shared_b = nullptr;
  bool transposed = false;
  bool adds = true;
};

void gather_left(const Operands& operands, Left& a) {
  check_whole(operands);
  ++products;
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = operand_of<Fragments>(operands, lane);
    for (int i = 0; i < 8; ++i) {
      a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] =
          widen(own.a[i / 2], i % 2, own.bfloat);
    }
  }
}

void add_product(const Operands& operands, const Left& a, const Right& b, int matrix) {
  for (int row = 0; row < 16; ++row) {
    const auto sum = [&](int column) -> float& {
      const auto& owner = operand_of<Fragments>(operands, row % 8 * 4 + column / 2);
      return owner.sums[matrix][row / 8 * 2 + column % 2];
    };
    float sums[8] = {};
    if (operand_of<Fragments>(operands, 0).adds) {
      for (int column = 0; column < 8; ++column) sums[column] = sum(column);
    }
    add_row(a[row], b, sums);
    for (int column = 0; column < 8; ++column) sum(column) = sums[column];
  }
}

void multiply(const Operands& operands) {
  Left a;
  gather_left(operands, a);
  Right b;
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = operand_of<Fragments>(operands, lane);
    for (int i = 0; i < 4; ++i) {
      b[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] = widen(own.b[i / 2], i % 2, own.bfloat);
    }
  }
  add_product(operands, a, b, 0);
}

/// The swizzle changes bits 4 to 6 of an address by bits 7 to 9.
const std::byte* element_of(const Fragments& product, int k, int column) {
  const std::byte* plain =
      product.shared_b + (product.transposed ? k * 128 + column * 2 : column * 128 + k * 2);
  const auto address = reinterpret_cast<intptr_t>(plain);
  return plain + ((address ^ (address >> 3 & 0x70)) - address);
}

void multiply_shared(const Operands& operands) {
  Left a;
  gather_left(operands, a);
  const auto& first = operand_of<Fragments>(operands, 0);
  for (int matrix = 0; matrix < 8; ++matrix) {
    Right b;
    for (int i = 0; i < 16 * 8; ++i) {
      uint16_t bits = 0;
      std::memcpy(&bits, element_of(first, i / 8, matrix * 8 + i % 8), sizeof bits);
      b[i / 8][i % 8] = widen(bits, 0, first.bfloat);
    }
    add_product(operands, a, b, matrix);
  }
}

/// A thread's products that are under way. Not a vector, for the reason that `Copies` gives.
struct Started {
  static constexpr int kMost = 64;
  int count;
  int grouped;  // Those in any group come first, and of them those in earlier groups.
  int earlier;
  std::array<Fragments, kMost> items;
};
std::array<Started, kMaxThreads> started;

/// Each lane tells ThreadSanitizer of a share of what the warp reads.
void note_reads(const Fragments& product) {
  for (int i = own_lane(); i < 128; i += kLanes) {
    note_read(product.transposed ? element_of(product, i / 8, i % 8 * 8)
                                 : element_of(product, i % 2 * 8, i / 2),
              16);
  }
}

}  // namespace

int64_t tensor_products() { return products; }

void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, bool bfloat) {
  Fragments own{.sums = &sums, .a = a, .bfloat = bfloat, .b = {b0, b1}};
  meet(kWholeWarp, &multiply, &own);
}

void start_product(float (*sums)[4], const uint32_t (&a)[4], const void* b, bool adds,
                   bool transposed, bool bfloat) {
  if (blockDim.x % (4 * kLanes) != 0) thread_fault("wgmma needs whole warpgroups");
  const size_t offset = reinterpret_cast<uintptr_t>(b) % 1024;
  if (offset % 32 != 0 || offset >= (transposed ? 32 : 128)) {
    thread_fault("wgmma's matrix does not begin where the swizzle does");
  }
  if (!is_shared(b, (transposed ? 16 : 64) * 128 - offset)) {
    thread_fault("wgmma reads outside shared memory");
  }
  Started& own = started[threadIdx.x];
  if (own.count == Started::kMost) thread_fault("more products are under way than can be emulated");
  own.items[own.count++] = {.sums = sums,
                            .a = a,
                            .bfloat = bfloat,
                            .shared_b = static_cast<const std::byte*>(b),
                            .transposed = transposed,
                            .adds = adds};
  if (finds_races()) note_reads(own.items[own.count - 1]);
}

void group_products() {
  Started& own = started[threadIdx.x];
  own.earlier = std::exchange(own.grouped, own.count);
}

void wait_for_products(bool last_group_too) {
  Started& own = started[threadIdx.x];
  const int count = last_group_too ? own.grouped : own.earlier;
  for (Fragments& product : std::span(own.items).first(count)) {
    meet(kWholeWarp, &multiply_shared, &product);
    if (finds_races()) note_reads(product);
  }
  unseen([&] { std::shift_left(own.items.begin(), own.items.begin() + own.count, count); });
  own.count -= count;
  own.grouped -= count;
  own.earlier = 0;
}

}  // namespace pagedkv::emulator
