// Float types, comparisons and random numbers.
#pragma once

#include <gtest/gtest.h>
#include <pagedkv/tensor.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

namespace pagedkv::test {

using Values = std::vector<double>;

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

inline constexpr std::array kFloatTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

size_t size_of(DType dtype);

/// The nearest value of one of `kFloatTypes`, ties to even.
double round_to(DType dtype, double x);
void encode(DType dtype, double x, std::byte* to);
double decode(DType dtype, const std::byte* from);

/// The distance between neighbours near 1.
double spacing(DType dtype);

struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

/// An expected NaN asks for any value that is not finite, since sums of infinities depend on order.
testing::AssertionResult agree(std::span<const double> actual, std::span<const double> expected,
                               Tolerance tolerance = {});

/// SplitMix64. Unlike the standard distributions, it gives the same numbers with every library.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits();
  /// Both ends are included.
  int64_t between(int64_t low, int64_t high);
  bool one_in(int64_t n) { return between(1, n) == 1; }
  /// Uniform in [-bound, bound).
  Values values(int64_t count, double bound = 1);

 private:
  uint64_t state_;
};

uint64_t mix(uint64_t seed, uint64_t value);

}  // namespace pagedkv::test
