#include "support/numbers.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace pagedkv::test {
namespace {

/// An IEEE 754 binary type.
struct Binary {
  int exponent_bits;
  int fraction_bits;

  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] int top_exponent() const { return (1 << exponent_bits) - 1; }
};

Binary binary(DType dtype) {
  if (dtype == DType::kFloat32) return {8, 23};
  if (dtype == DType::kFloat16) return {5, 10};
  if (dtype == DType::kBFloat16) return {8, 7};
  throw std::logic_error("not a type that attention takes");
}

}  // namespace

size_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat64:
    case DType::kInt64:
    case DType::kUInt64:
      return 8;
    case DType::kFloat32:
    case DType::kInt32:
    case DType::kUInt32:
      return 4;
    case DType::kFloat16:
    case DType::kBFloat16:
    case DType::kInt16:
    case DType::kUInt16:
      return 2;
    default:
      return 1;
  }
}

double round_to(DType dtype, double x) {
  if (dtype == DType::kFloat32) return static_cast<float>(x);
  if (x == 0 || !std::isfinite(x)) return x;
  const Binary type = binary(dtype);
  const double step =
      std::ldexp(1.0, std::max(std::ilogb(x), 1 - type.bias()) - type.fraction_bits);
  const double rounded = std::rint(x / step) * step;
  return std::ilogb(rounded) > type.bias() ? std::copysign(kInfinity, x) : rounded;
}

void encode(DType dtype, double x, std::byte* to) {
  if (dtype == DType::kFloat32) {
    const auto single = static_cast<float>(x);
    std::memcpy(to, &single, sizeof single);
    return;
  }
  const Binary type = binary(dtype);
  const double size = std::abs(round_to(dtype, x));
  int code = type.top_exponent() << type.fraction_bits;
  if (std::isnan(size)) {
    code += 1 << (type.fraction_bits - 1);
  } else if (!std::isinf(size)) {
    // The leading one of a normal number carries into the exponent field.
    const int exponent = std::max(std::ilogb(size), 1 - type.bias());
    code = ((exponent + type.bias() - 1) << type.fraction_bits) +
           static_cast<int>(std::ldexp(size, type.fraction_bits - exponent));
  }
  const auto half = static_cast<uint16_t>(std::signbit(x) ? code | 0x8000 : code);
  std::memcpy(to, &half, sizeof half);
}

double decode(DType dtype, const std::byte* from) {
  if (dtype == DType::kFloat32) {
    float single = 0;
    std::memcpy(&single, from, sizeof single);
    return single;
  }
  const Binary type = binary(dtype);
  uint16_t half = 0;
  std::memcpy(&half, from, sizeof half);
  const int one = 1 << type.fraction_bits;
  const int exponent = (half & 0x7fff) / one;
  const int fraction = half % one;
  const double sign = half >= 0x8000 ? -1 : 1;
  if (exponent == type.top_exponent()) return fraction == 0 ? sign * kInfinity : std::nan("");
  return sign * std::ldexp(exponent == 0 ? fraction : one + fraction,
                           std::max(exponent, 1) - type.bias() - type.fraction_bits);
}

double spacing(DType dtype) { return std::ldexp(1.0, -binary(dtype).fraction_bits); }

testing::AssertionResult agree(std::span<const double> actual, std::span<const double> expected,
                               Tolerance tolerance) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    const double want = expected[i];
    if (actual[i] == want || (std::isnan(want) && !std::isfinite(actual[i]))) continue;
    const double allowed = tolerance.absolute + tolerance.relative * std::abs(want);
    if (std::isfinite(want) && std::abs(actual[i] - want) <= allowed) continue;
    return testing::AssertionFailure() << "value " << i << " of " << actual.size() << " is "
                                       << actual[i] << ", not " << want << " within " << allowed;
  }
  return testing::AssertionSuccess();
}

uint64_t Random::bits() {
  uint64_t z = state_ += 0x9e3779b97f4a7c15U;
  z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9U;
  z = (z ^ (z >> 27U)) * 0x94d049bb133111ebU;
  return z ^ (z >> 31U);
}

int64_t Random::between(int64_t low, int64_t high) {
  return low + static_cast<int64_t>(bits() % static_cast<uint64_t>(high - low + 1));
}

Values Random::values(int64_t count, double bound) {
  Values result(count);
  for (double& x : result) x = bound * (static_cast<double>(bits() >> 11U) * 0x1p-52 - 1);
  return result;
}

uint64_t mix(uint64_t seed, uint64_t value) { return Random(Random(seed).bits() ^ value).bits(); }

}  // namespace pagedkv::test
