// The storage formats as docs/formats.md states them, in float64, and what rounding to them allows.
#pragma once

#include <pagedkv/layer.h>

#include <array>
#include <cstdint>
#include <span>

#include "support/numbers.h"

namespace pagedkv::test {

inline constexpr std::array kFormats = {Format::kFloat32,    Format::kFloat16,    Format::kBFloat16,
                                        Format::kFloat8E4M3, Format::kFloat8E5M2, Format::kInt8,
                                        Format::kInt4};

bool has_integer_codes(Format format);
bool has_float8_codes(Format format);
/// Whether the layer turns, centers or spreads its keys before it rounds them.
bool changes_keys(const Layer& layer);

struct Encoding {
  Format format = Format::kFloat32;
  float scale = 1;    ///< Of FP8.
  int64_t block = 1;  ///< Of the rotation before integer rounding; 1 for none.
};

Encoding key_encoding(const Layer& layer);
/// Not for a latent layer, whose value is part of its stored key.
Encoding value_encoding(const Layer& layer);

/// Replaces one head of one token by what the encoding keeps of it. For a compressed format,
/// returns how far the closest element was from getting another code.
double round_as_stored(const Encoding& encoding, std::span<double> head);

/// For attention over inputs of order 1, against a reference that sees the same stored values.
Tolerance output_tolerance(const Layer& layer, DType out);
Tolerance lse_tolerance(const Layer& layer);
/// What tensor cores add to those two, by rounding a turned query and the weights to 16 bits.
double tensor_core_score_error(const Layer& layer);
double tensor_core_weight_error(const Layer& layer);
/// For what `read` returns. Zero, unless it takes arithmetic: RoPE, a center, a spread or an
/// integer format.
Tolerance key_tolerance(const Layer& layer, DType out);
Tolerance value_tolerance(const Layer& layer, DType out);

}  // namespace pagedkv::test
