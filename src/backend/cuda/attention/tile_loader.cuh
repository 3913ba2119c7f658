// Brings a block's queries, and one tile of keys and values after another, into shared memory as
// the 16-bit matrices that the tensor cores take.
#pragma once

#include <cstdint>

#include "backend/cuda/attention/block.cuh"

namespace pagedkv::cuda {

/// The 16 bytes that an asynchronous copy moves, and that make a row of an 8 x 8 matrix.
inline constexpr int kChunk = 16;

/// The offset of a chunk in a matrix whose rows hold `kDim` elements. Swapping the chunks of each
/// row differently puts a column of them in eight different banks.
template <int kDim>
__device__ __forceinline__ int chunk_at(int row, int chunk) {
  return row * kDim * 2 + (chunk ^ (row % 8)) * kChunk;
}

/// Whether a tile in this codec's format can be widened to float16.
template <class AnyCodec>
inline constexpr bool kWidens = fits_float16(AnyCodec::kOperands);

/// Turns the dot products of one query row into scores. Each is multiplied by `unit`, and a key's
/// zero point adds `sum` times itself.
struct QueryScale {
  float unit;
  float sum;
};

template <Operands kOperands, int kDim, bool kWide>
class TileLoader {
  static constexpr int kKeys = Tiling(kOperands, kDim, kWide).keys;
  static constexpr int kRows = Tiling(kOperands, kDim, kWide).rows();
  static constexpr int kWarps = Tiling(kOperands, kDim, kWide).warps();
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kChunks = kDim * 2 / kChunk;  // In a row.
  static constexpr int kAffineBytes = kKeys * sizeof(Affine);
  static constexpr bool kCoded = kOperands == Operands::kCodes;
  static constexpr DType kType =
      kOperands == Operands::kBFloat16 ? DType::kBFloat16 : DType::kFloat16;
  static_assert(kKeys * kChunks % kThreads == 0 && kRows * kChunks % kThreads == 0);

 public:
  __device__ TileLoader(const AttentionCall& call, const BlockRows& rows,
                        const SharedLayout& shared)
      : call_(call), rows_(rows), shared_(shared), cursor_(rows.job) {}

  /// Starts the first tile, and leaves the queries in place and their scales in `query_scales`.
  __device__ __forceinline__ void start() {
    copy_queries();
    find_keys(0);
    find_keys(1);
    __syncthreads();
    copy_tile(0);
    if (call_.q.dtype == kType && !kCoded && call_.layer.rope.pairs == 0) {
      for (int row = thread(); row < kRows; row += kThreads)
        query_scales()[row] = {call_.score_factor, 0};
    } else {
      ptx::wait_for_copies();
      __syncthreads();
      for (int row = warp_id(); row < kRows; row += kWarps) prepare_query(row);
    }
    __syncthreads();
  }

  /// Waits for `tile` and starts the next. Returns whether `masks` applies to it.
  __device__ __forceinline__ bool advance(int tile) {
    ptx::wait_for_copies();
    __syncthreads();  // After this, no warp still reads the previous tile.
    const Job& job = rows_.job;
    const int stop = (tile + 1) * kKeys;
    if (stop < job.keys) copy_tile(tile + 1);
    const bool masked = tile * kKeys < job.unmasked_start || stop > job.unmasked_stop;
    if (masked) make_masks(tile);
    if constexpr (kCoded) {
      widen_plane(call_.layer.keys, stage(tile), keys(tile));
      if (!call_.layer.latent) {
        widen_plane(call_.layer.values, stage(tile) + shared_.stage_values, values(tile));
      }
    }
    if (masked || kCoded) __syncthreads();
    find_keys(tile + 2);
    return masked;
  }

  /// Offsets in shared memory.
  [[nodiscard]] __device__ int keys(int tile) const { return kCoded ? shared_.tiles : stage(tile); }
  [[nodiscard]] __device__ int values(int tile) const { return keys(tile) + shared_.tile_values; }

  [[nodiscard]] __device__ const Affine* key_affines(int tile) const {
    return shared_array<Affine>(stage(tile));
  }
  [[nodiscard]] __device__ const Affine* value_affines(int tile) const {
    return shared_array<Affine>(stage(tile) + shared_.stage_values);
  }
  /// [row][32 keys]
  [[nodiscard]] __device__ uint32_t* masks() const { return shared_array<uint32_t>(shared_.masks); }
  /// These share memory with the masks, so the first `advance` overwrites them.
  [[nodiscard]] __device__ QueryScale* query_scales() const {
    return shared_array<QueryScale>(shared_.masks);
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }

  [[nodiscard]] __device__ int stage(int tile) const {
    return shared_.stages + tile % 2 * shared_.stage_bytes;
  }
  [[nodiscard]] __device__ KeyPlace* places(int tile) const {
    return shared_array<KeyPlace>(shared_.places) + tile % 2 * kKeys;
  }

  __device__ __forceinline__ void find_keys(int tile) {
    if (thread() >= kKeys) return;
    places(tile)[thread()] = cursor_.find(call_, rows_, tile * kKeys + thread());
  }

  /// Copies the queries unchanged, and pads them with zeros.
  __device__ __forceinline__ void copy_queries() {
    const Rows& q = call_.q;
    const bool whole_chunks =
        q.stride == 2 &&
        (reinterpret_cast<intptr_t>(q.data) | q.token_stride | q.head_stride) % kChunk == 0;
#pragma unroll 1
    for (int i = thread(); i < kRows * kChunks; i += kThreads) {
      const int row = i / kChunks;
      const int channel = i % kChunks * 8;
      const bool present = row < rows_.count() && channel < call_.layer.keys.dim;
      const std::byte* from = q.data;
      if (present) from = q.at(rows_.entry(call_, row).token, rows_.head(row)) + channel * q.stride;
      auto* to = shared_array<uint16_t>(chunk_at<kDim>(row, i % kChunks));
      if (whole_chunks) {
        ptx::copy_async<kChunk>(to, from, present);
        continue;
      }
      for (int j = 0; j < 8; ++j) {
        to[j] = present ? *reinterpret_cast<const uint16_t*>(from + j * q.stride) : 0;
      }
    }
  }

  /// Rotates a query, and scales it by a power of two so that float16 holds it whatever its size.
  __device__ __forceinline__ void prepare_query(int row) {
    QueryScale scale{0, 0};
    if (row < rows_.count()) {
      // The memory of tile 1 is still free, and serves as scratch.
      float* floats = shared_array<float>(keys(1)) + warp_id() * kDim;
      const int dim = call_.layer.keys.dim;
      const auto element = [&](int i) {
        return shared_array<std::byte>(chunk_at<kDim>(row, i / 8) + i % 8 * 2);
      };
      for (int i = lane_id(); i < dim; i += kWarp)
        floats[i] = load_float(call_.q.dtype, element(i));
      __syncwarp();
      rotate_and_mix_query(call_, rows_.job, rows_.entry(call_, row).token, floats);
      float largest = 0;
      for (int i = lane_id(); i < dim; i += kWarp) largest = fmaxf(largest, fabsf(floats[i]));
      largest = fminf(fmaxf(max_of_lanes(largest), 0x1p-100F), 0x1p100F);
      const float unit = __uint_as_float(__float_as_uint(largest) & 0x7F800000);
      const float inverse = 1 / unit;
      // The sum is of the rounded query. Otherwise the rounding errors would be multiplied by the
      // codes alone, which can be far larger than the keys that they make with the zero point.
      float sum = 0;
      for (int i = lane_id(); i < dim; i += kWarp) {
        store_float(kType, element(i), floats[i] * inverse);
        sum += load_float(kType, element(i));
      }
      scale = {unit * call_.score_factor, sum_of_lanes(sum) * unit * call_.score_factor};
      __syncwarp();
    }
    if (lane_id() == 0) query_scales()[row] = scale;
  }

  __device__ __forceinline__ void copy_tile(int tile) {
    copy_plane<&KeyPlace::key>(call_.layer.keys, places(tile), stage(tile));
    if (!call_.layer.latent) {
      copy_plane<&KeyPlace::value>(call_.layer.values, places(tile),
                                   stage(tile) + shared_.stage_values);
    }
  }

  /// Keys past the end of the job become zeros, so no unused slot is ever read.
  template <const std::byte* KeyPlace::*kRow>
  __device__ __forceinline__ void copy_plane(const PlaneLayout& plane, const KeyPlace* from,
                                             int to) {
#pragma unroll 2
    for (int round = 0; round < kKeys * kChunks / kThreads; ++round) {
      const unsigned i = round * kThreads + threadIdx.x;
      const int key = static_cast<int>(i / kChunks);
      const int chunk = static_cast<int>(i % kChunks);
      const bool in_row = chunk * kChunk < plane.code_bytes;
      if (kCoded && !in_row) continue;
      const KeyPlace& place = from[key];
      const int offset = kCoded ? kAffineBytes + key * plane.code_bytes + chunk * kChunk
                                : chunk_at<kDim>(key, chunk);
      ptx::copy_async<kChunk>(shared_array<std::byte>(to + offset),
                              place.*kRow + (in_row ? chunk * kChunk : 0),
                              in_row && place.span != KeyPlace::kAbsent);
    }
    if (!kCoded || thread() >= kKeys) return;
    Affine* affine = shared_array<Affine>(to) + thread();
    if (plane.affine_bytes > 0) {
      const KeyPlace& place = from[thread()];
      ptx::copy_async<sizeof(Affine)>(affine, place.*kRow + plane.to_affine(place.slot),
                                      place.span != KeyPlace::kAbsent);
    } else {
      *affine = {plane.scale, 0};
    }
  }

  __device__ __forceinline__ void widen_plane(const PlaneLayout& plane, int from, int to) {
    // The value of a latent layer is never widened alone, so `dim` is that of the stored row.
    with_codec(plane.format, [&]<class AnyCodec>(AnyCodec) {
      if constexpr (kWidens<AnyCodec>) {
#pragma unroll 2
        for (int round = 0; round < kKeys * kChunks / kThreads; ++round) {
          const unsigned i = round * kThreads + threadIdx.x;
          const int key = static_cast<int>(i / kChunks);
          const int chunk = static_cast<int>(i % kChunks);
          const auto* row = shared_array<std::byte>(from + kAffineBytes + key * plane.code_bytes);
          *shared_array<uint4>(to + chunk_at<kDim>(key, chunk)) =
              chunk * 8 < plane.dim ? AnyCodec::widen(row, chunk) : uint4{};
        }
      }
    });
  }

  /// Each warp takes a token at a time, and each of its lanes tests one key.
  __device__ __forceinline__ void make_masks(int tile) {
#pragma unroll 1
    for (int index = warp_id(); index < rows_.job.tokens; index += kWarps) {
      const Query& query = call_.queries[call_.entries[rows_.job.first_entry + index].token];
#pragma unroll 1
      for (int word = 0; word < kKeys / kWarp; ++word) {
        const bool seen = sees(call_, query, places(tile)[word * kWarp + lane_id()]);
        const uint32_t bits = __ballot_sync(kAllLanes, seen);
        for (int head = lane_id(); head < rows_.heads; head += kWarp) {
          masks()[(index * rows_.heads + head) * 2 + word] = bits;
        }
      }
    }
  }

  const AttentionCall& call_;
  const BlockRows& rows_;
  const SharedLayout& shared_;
  KeyCursor cursor_;
};

}  // namespace pagedkv::cuda
