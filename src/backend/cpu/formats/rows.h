// Turns one row of floats into, and back from, the caller's tensors and the storage formats.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/kv_view.h"
#include "model/model.h"
#include "pagedkv/tensor.h"

namespace pagedkv::cpu {

struct RowKernels {
  /// `count` elements of an attention dtype, `stride` elements apart.
  void (*load)(DType dtype, const void* from, int64_t stride, int64_t count, float* to);
  void (*store)(const float* from, int64_t count, DType dtype, void* to, int64_t stride);

  /// To and from a stored row of `row_bytes`, aligned like a float. `from` is overwritten.
  void (*encode)(const Plane& plane, float* from, std::byte* row);
  void (*decode)(const Plane& plane, const std::byte* row, float* to);

  /// The rotation that the plane's rows get before they are rounded, and its inverse.
  void (*mix)(const Plane& plane, float* row);
  void (*unmix)(const Plane& plane, float* row);

  /// These take one `KeyNormalization::head`. `denormalize` takes a weighted sum of stored rows,
  /// and `weight` is the sum of those weights.
  void (*normalize)(KeyNormalization head, int64_t dim, float* key);
  void (*denormalize)(KeyNormalization head, int64_t dim, float weight, float* row);
  /// Makes a query fit for normalized keys, and returns what its dot products with them then lack.
  float (*spread_query)(KeyNormalization head, int64_t dim, float* query);
};

/// Scratch for a stored row of any format.
constexpr int64_t stored_row_floats(int64_t dim) { return dim + 2; }

}  // namespace pagedkv::cpu
