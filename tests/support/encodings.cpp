#include "support/encodings.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

namespace pagedkv::test {
namespace {

constexpr double kFar = std::numeric_limits<double>::infinity();

/// The errors allowed on values of order 1: to a chain of float32 operations, to decoding an
/// integer row, and to rounding queries and weights to int16. An int8 step is about 1e-2.
constexpr double kFloat32Sums = 2e-5;
constexpr double kDecoding = 5e-7;
constexpr double kInt16Queries = 1e-3;
constexpr double kInt16Weights = 2e-4;

DType element_type(Format format) {
  if (format == Format::kFloat16) return DType::kFloat16;
  return format == Format::kBFloat16 ? DType::kBFloat16 : DType::kFloat32;
}

/// Rounds to a multiple of `step`, ties to even, and lowers `margin` to the distance from a tie.
double nearest(double x, double step, double& margin) {
  const double rounded = std::rint(x / step) * step;
  margin = std::min(margin, step / 2 - std::abs(x - rounded));
  return rounded;
}

double round_to_float8(const Encoding& encoding, std::span<double> head) {
  const bool e4m3 = encoding.format == Format::kFloat8E4M3;
  const double largest = e4m3 ? 448 : 57344;
  double margin = kFar;
  for (double& x : head) {
    if (x == 0 || std::isnan(x)) continue;
    const double scaled =
        std::clamp(round_to(DType::kFloat32, x / encoding.scale), -largest, largest);
    const int exponent = std::max(std::ilogb(scaled), e4m3 ? -6 : -14);
    const double code = nearest(scaled, std::ldexp(1.0, exponent - (e4m3 ? 3 : 2)), margin);
    x = round_to(DType::kFloat32, code * encoding.scale);
  }
  return margin * encoding.scale;
}

void flip_signs(std::span<double> head) {
  constexpr std::array<uint64_t, 2> kPi = {0x243F6A8885A308D3, 0x13198A2E03707344};
  for (size_t i = 0; i < head.size(); ++i) {
    if ((kPi[i % 128 / 64] & uint64_t{1} << i % 64) != 0) head[i] = -head[i];
  }
}

/// Multiplies each block by the orthonormal Hadamard matrix, which is its own inverse.
void transform(std::span<double> head, size_t block) {
  const Values given(head.begin(), head.end());
  for (size_t i = 0; i < head.size(); ++i) {
    const size_t row = i % block;
    double sum = 0;
    for (size_t column = 0; column < block; ++column) {
      sum += (std::popcount(row & column) % 2 == 0 ? 1 : -1) * given[i - row + column];
    }
    head[i] = sum / std::sqrt(block);
  }
}

double round_to_integers(const Encoding& encoding, std::span<double> head) {
  double margin = kFar;
  if (!std::ranges::all_of(head, [](double x) { return std::isfinite(x); })) {
    std::ranges::fill(head, std::nan(""));
    return margin;
  }
  if (encoding.block > 1) {
    flip_signs(head);
    transform(head, encoding.block);
  }
  const auto [low, high] = std::ranges::minmax(head);
  const double step = (high - low) / (encoding.format == Format::kInt8 ? 255 : 15);
  for (double& x : head) x = step == 0 ? low : low + nearest(x - low, step, margin);
  if (encoding.block > 1) {
    transform(head, encoding.block);
    flip_signs(head);
  }
  return margin;
}

/// The cache applies RoPE in float32 and the model in float64, so a key next to a tie may be stored
/// one step apart. Inputs avoid the ties of compressed formats, and of large 16-bit elements.
double rope_step(const Layer& layer) {
  return layer.rope ? spacing(element_type(layer.format)) : 0;
}

/// Undoing the rotation gathers the rounding of a row's zero point in one channel of each block.
Tolerance decoding_tolerance(const Layer& layer, DType out) {
  return {kDecoding * (1 + std::sqrt(key_encoding(layer).block)), spacing(out)};
}

double score_error(const Layer& layer) {
  return kFloat32Sums + rope_step(layer) + (has_integer_codes(layer.format) ? kInt16Queries : 0);
}

bool is_normalized(const Layer& layer) {
  return !layer.key_center.empty() || !layer.key_spread.empty();
}

double operand_spacing(const Layer& layer) {
  return spacing(layer.format == Format::kBFloat16 ? DType::kBFloat16 : DType::kFloat16);
}

}  // namespace

bool has_integer_codes(Format format) { return format == Format::kInt8 || format == Format::kInt4; }

bool has_float8_codes(Format format) {
  return format == Format::kFloat8E4M3 || format == Format::kFloat8E5M2;
}

bool changes_keys(const Layer& layer) { return layer.rope || is_normalized(layer); }

Encoding key_encoding(const Layer& layer) {
  const int64_t divided =
      layer.latent ? std::gcd(layer.head_dim, layer.value_dim.value_or(0)) : layer.head_dim;
  int64_t block = 1;
  while (divided % (2 * block) == 0) block *= 2;
  return {layer.format, layer.key_scale.value_or(1), block};
}

Encoding value_encoding(const Layer& layer) {
  return {layer.value_format.value_or(layer.format), layer.value_scale.value_or(1)};
}

double round_as_stored(const Encoding& encoding, std::span<double> head) {
  if (has_integer_codes(encoding.format)) return round_to_integers(encoding, head);
  if (has_float8_codes(encoding.format)) return round_to_float8(encoding, head);
  for (double& x : head) x = round_to(element_type(encoding.format), x);
  return kFar;
}

Tolerance output_tolerance(const Layer& layer, DType out) {
  const double weights = has_integer_codes(value_encoding(layer).format) ? kInt16Weights : 0;
  return {score_error(layer) + weights, spacing(out) / 2};
}

Tolerance lse_tolerance(const Layer& layer) {
  return {score_error(layer), 4 * spacing(DType::kFloat32)};
}

// Each channel of the query is off by half a spacing at most, and scores deviate by 2. The errors
// of a score then deviate by less than half a spacing, so this allows over four deviations.
double tensor_core_score_error(const Layer& layer) {
  return changes_keys(layer) || has_integer_codes(layer.format) ? 2 * operand_spacing(layer) : 0;
}

// Each weight is off by half a spacing at most, and values span 2.
double tensor_core_weight_error(const Layer& layer) { return operand_spacing(layer); }

Tolerance key_tolerance(const Layer& layer, DType out) {
  if (has_integer_codes(layer.format)) return decoding_tolerance(layer, out);
  if (is_normalized(layer)) return {kDecoding, spacing(out)};
  if (!layer.rope || has_float8_codes(layer.format)) return {};
  return {4 * spacing(DType::kFloat32), rope_step(layer) + spacing(out)};
}

Tolerance value_tolerance(const Layer& layer, DType out) {
  if (has_integer_codes(value_encoding(layer).format)) return decoding_tolerance(layer, out);
  return layer.latent && is_normalized(layer) ? key_tolerance(layer, out) : Tolerance{};
}

}  // namespace pagedkv::test
