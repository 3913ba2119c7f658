// What a warp does with one row, held as floats in shared memory. Every lane makes each call, and
// all lanes see the whole row afterwards.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "backend/cuda/launch.cuh"
#include "backend/cuda/layout.h"
#include "backend/cuda/ptx.cuh"

namespace pagedkv::cuda {

__device__ __forceinline__ int lane_id() { return static_cast<int>(threadIdx.x % kWarp); }
__device__ __forceinline__ int warp_id() { return static_cast<int>(threadIdx.x / kWarp); }

template <class T>
__device__ __forceinline__ T* shared_array(int offset_bytes = 0) {
  return reinterpret_cast<T*>(ptx::shared_memory() + offset_bytes);
}

template <class To, class From>
__device__ __forceinline__ To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

/// Each lane gets `x` of that `lane` in its aligned group of `kLanes` lanes.
template <int kLanes = kWarp, class T>
__device__ __forceinline__ T from_lane(T x, int lane) {
  if constexpr (std::is_pointer_v<T>) {
    return bits_as<T>(from_lane<kLanes>(bits_as<uint64_t>(x), lane));
  } else {
    return __shfl_sync(kAllLanes, x, lane, kLanes);
  }
}

/// Each lane gets the sum over its aligned group of `kLanes` lanes.
template <int kLanes = kWarp>
__device__ __forceinline__ float sum_of_lanes(float x) {
#pragma unroll
  for (int gap = 1; gap < kLanes; gap *= 2) x += __shfl_xor_sync(kAllLanes, x, gap);
  return x;
}

/// The same for the maximum, which ignores NaN.
template <int kLanes = kWarp>
__device__ __forceinline__ float max_of_lanes(float x) {
#pragma unroll
  for (int gap = 1; gap < kLanes; gap *= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, gap));
  return x;
}

__device__ __forceinline__ float load_float(DType dtype, const std::byte* at) {
  if (dtype == DType::kFloat32) return *reinterpret_cast<const float*>(at);
  if (dtype == DType::kFloat16) return __half2float(*reinterpret_cast<const __half*>(at));
  return __bfloat162float(*reinterpret_cast<const __nv_bfloat16*>(at));
}

__device__ __forceinline__ void store_float(DType dtype, std::byte* at, float x) {
  if (dtype == DType::kFloat32) {
    *reinterpret_cast<float*>(at) = x;
  } else if (dtype == DType::kFloat16) {
    *reinterpret_cast<__half*>(at) = __float2half_rn(x);
  } else {
    *reinterpret_cast<__nv_bfloat16*>(at) = __float2bfloat16_rn(x);
  }
}

__device__ __forceinline__ void load_row(const Rows& from, int64_t token, int head, int dim,
                                         float* row) {
  const std::byte* start = from.at(token, head);
  for (int i = lane_id(); i < dim; i += kWarp) {
    row[i] = load_float(from.dtype, start + i * from.stride);
  }
  __syncwarp();
}

__device__ __forceinline__ void store_row(const float* row, int dim, float factor, const Rows& to,
                                          int64_t token, int head) {
  std::byte* start = to.at(token, head);
  for (int i = lane_id(); i < dim; i += kWarp) {
    store_float(to.dtype, start + i * to.stride, row[i] * factor);
  }
}

__device__ __forceinline__ void rotate(const RopeLayout& rope, int64_t position, float* row) {
  if (rope.pairs == 0) return;
  for (int i = lane_id(); i < rope.pairs; i += kWarp) {
    // Whole turns are dropped in float64. What is left fits a float32.
    const double turns = static_cast<double>(position) * rope.turns[i];
    float sine = 0;
    float cosine = 0;
    sincospif(static_cast<float>(2 * (turns - rint(turns))), &sine, &cosine);
    float* x = row + rope.first + (rope.interleaved ? 2 * i : i);
    float* y = x + (rope.interleaved ? 1 : rope.pairs);
    const float a = *x;
    const float b = *y;
    *x = a * cosine - b * sine;
    *y = b * cosine + a * sine;
  }
  __syncwarp();
}

__device__ __forceinline__ void normalize(const LayerLayout& layer, int kv_head, float* key) {
  if (!layer.normalization.is_set()) return;
  const KeyNormalization head = layer.normalization.head(kv_head, layer.keys.dim);
  for (int i = lane_id(); i < layer.keys.dim; i += kWarp) {
    key[i] = (key[i] - head.center[i]) / head.spread[i];
  }
  __syncwarp();
}

/// For the first `dim` channels of a weighted sum of stored keys. `weight` sums those weights.
__device__ __forceinline__ void denormalize(const LayerLayout& layer, int kv_head, int dim,
                                            float weight, float* row) {
  if (!layer.normalization.is_set()) return;
  const KeyNormalization head = layer.normalization.head(kv_head, layer.keys.dim);
  for (int i = lane_id(); i < dim; i += kWarp) {
    row[i] = fmaf(row[i], head.spread[i], weight * head.center[i]);
  }
  __syncwarp();
}

/// Makes a query fit for normalized keys, and returns what its dot products with them then lack.
__device__ __forceinline__ float spread_query(const LayerLayout& layer, int kv_head, float* query) {
  if (!layer.normalization.is_set()) return 0;
  const KeyNormalization head = layer.normalization.head(kv_head, layer.keys.dim);
  float lacking = 0;
  for (int i = lane_id(); i < layer.keys.dim; i += kWarp) {
    lacking = fmaf(query[i], head.center[i], lacking);
    query[i] *= head.spread[i];
  }
  __syncwarp();
  return sum_of_lanes(lacking);
}

/// Also scales by 1 / sqrt(`mix_block`), so that `mix` preserves dot products.
__device__ __forceinline__ void apply_signs(const PlaneLayout& plane, float* row) {
  const float scale = 1 / sqrtf(static_cast<float>(plane.mix_block));
  for (int i = lane_id(); i < plane.dim; i += kWarp) row[i] *= flips_sign(i) ? -scale : scale;
  __syncwarp();
}

__device__ __forceinline__ void butterflies(const PlaneLayout& plane, float* row) {
  for (int gap = 1; gap < plane.mix_block; gap *= 2) {
    for (int pair = lane_id(); pair < plane.dim / 2; pair += kWarp) {
      const int i = pair + (pair & -gap);
      const float a = row[i];
      const float b = row[i + gap];
      row[i] = a + b;
      row[i + gap] = a - b;
    }
    __syncwarp();
  }
}

__device__ __forceinline__ void mix(const PlaneLayout& plane, float* row) {
  if (plane.mix_block == 1) return;
  apply_signs(plane, row);
  butterflies(plane, row);
}

__device__ __forceinline__ void unmix(const PlaneLayout& plane, float* row) {
  if (plane.mix_block == 1) return;
  butterflies(plane, row);
  apply_signs(plane, row);
}

}  // namespace pagedkv::cuda
