// Attention on tensor cores: one kernel for decode, prefill, trees and latent layers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backend/cuda/attention/block.cuh"
#include "backend/cuda/attention/tile_loader.cuh"

namespace pagedkv::cuda {
namespace {

/// The online softmax of one warp, in registers. Of each 16 x 8 matrix of scores or sums a lane
/// holds columns 2c and 2c + 1, where c = lane % 4, in row lane / 4 (its "side" 0) and eight below.
template <Operands kOperands, int kDim, bool kWide>
class WarpSoftmax {
  using Loader = TileLoader<kOperands, kDim, kWide>;
  using T = std::conditional_t<kOperands == Operands::kBFloat16, __nv_bfloat16, __half>;
  static constexpr bool kCoded = kOperands == Operands::kCodes;
  static constexpr int kKeys = Tiling(kOperands, kDim, kWide).keys;
  static constexpr int kTiles = Tiling(kOperands, kDim, kWide).row_tiles;
  static constexpr int kRowWarps = Tiling(kOperands, kDim, kWide).row_warps;
  static constexpr int kValueDim = Tiling(kOperands, kDim, kWide).value_dim;
  static constexpr int kChannels = kValueDim / Tiling(kOperands, kDim, kWide).value_warps;
  // The greatest weight is 2 to this power, so that far smaller ones survive in float16.
  static constexpr float kLift = kOperands == Operands::kFloat16 ? 7 : 0;
  static constexpr float kCodedPeak = 128;
  static constexpr float kLeastPeak = 1e-35F;

  struct Row {
    QueryScale query;
    float maximum = kNoMaximum;
    float total = 0;  // Of this lane's columns.
    // These two serve codes. Each weight is multiplied by its value's scale, and `peak` is the
    // largest such product. The sums count units of peak / kCodedPeak, so that the products fit
    // float16 whatever the scales are.
    float peak = kLeastPeak;
    float zeros = 0;  // The weighted zero points of this lane's columns.
  };
  using Scores = float[kKeys / 8][4];

 public:
  static constexpr int kResultFloats = kValueDim + SharedLayout::kResultPadding;

  __device__ explicit WarpSoftmax(const Loader& loader) {
    for_each_row([&](int tile, int side) {
      rows_[tile][side].query = loader.query_scales()[row_index(tile, side)];
    });
  }

  __device__ static int first_row() { return warp_id() % kRowWarps * kTiles * 16; }

  __device__ __forceinline__ void add(const Loader& loader, int index, bool masked,
                                      const AttentionCall& call) {
    Scores scores[kTiles] = {};
    multiply_keys(loader.keys(index), scores);
    for_each_row([&](int tile, int side) {
      scale_scores(loader, index, rows_[tile][side], side, scores[tile]);
      transform_scores(call, [&](const auto& action) {
        for_each_score(scores[tile], side, [&](float& score, int) { action(score); });
      });
      if (masked) hide(loader.masks() + 2 * row_index(tile, side), side, scores[tile]);
      const float decay = weigh(loader, index, rows_[tile][side], side, scores[tile]);
      if (__any_sync(kAllLanes, decay != 1) == 0) return;  // Usual in late tiles.
#pragma unroll
      for (auto& sums : sums_[tile]) {
        sums[2 * side] *= decay;
        sums[2 * side + 1] *= decay;
      }
    });
    multiply_values(loader.values(index), scores);
  }

  /// Writes each row's sums, maximum and total. Returns whether this lane's sums are all finite.
  __device__ __forceinline__ bool store(float* results) {
    float nan_check = 0;
    for_each_row([&](int tile, int side) {
      const Row& row = rows_[tile][side];
      const float unit = kCoded ? row.peak / kCodedPeak : 1;
      const float zeros = kCoded ? sum_of_lanes<4>(row.zeros) : 0;
      const float total = sum_of_lanes<4>(row.total);
      float* result = results + row_index(tile, side) * kResultFloats;
#pragma unroll
      for (int i = 0; i < kChannels / 8; ++i) {
        const float2 sums{fmaf(sums_[tile][i][2 * side], unit, zeros),
                          fmaf(sums_[tile][i][2 * side + 1], unit, zeros)};
        *reinterpret_cast<float2*>(result + first_channel() + 8 * i + first_column()) = sums;
        nan_check = fmaf(sums.x, 0.0F, fmaf(sums.y, 0.0F, nan_check));
      }
      if (first_channel() + first_column() == 0) {
        *reinterpret_cast<float2*>(result + kValueDim) = {row.maximum, total};
      }
    });
    return nan_check == 0;
  }

 private:
  __device__ static int first_channel() { return warp_id() / kRowWarps * kChannels; }
  __device__ static int first_column() { return lane_id() % 4 * 2; }
  __device__ static int row_index(int tile, int side) {
    return first_row() + tile * 16 + side * 8 + lane_id() / 4;
  }

  template <class Action>
  __device__ __forceinline__ static void for_each_row(const Action& action) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) action(i / 2, i % 2);
  }

  /// Calls `action(score, key)` for this lane's scores in a row. `key` counts from `first_column`.
  template <class Action>
  __device__ __forceinline__ static void for_each_score(Scores& scores, int side,
                                                        const Action& action) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) action(scores[i / 2][2 * side + i % 2], i / 2 * 8 + i % 2);
  }

  /// Given `offset` = `chunk_at(row, chunk)`, returns the address of `chunk_at(row + rows, chunk +
  /// chunks)` and needs fewer registers than that call. `rows` must be a multiple of 8, and
  /// `chunks` must have no bit in common with `chunk`.
  __device__ __forceinline__ static const std::byte* moved(int offset, int rows, int chunks) {
    return shared_array<std::byte>((offset ^ (chunks % 8 * kChunk)) + chunks / 8 * 8 * kChunk +
                                   rows * kDim * 2);
  }

  __device__ __forceinline__ static uint32_t pack(float low, float high) {
    if constexpr (std::is_same_v<T, __half>) {
      return bits_as<uint32_t>(__floats2half2_rn(low, high));
    } else {
      return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
    }
  }

  __device__ __forceinline__ static void multiply_keys(int keys, Scores (&scores)[kTiles]) {
    const int lane = lane_id();
    const int query_row = chunk_at<kDim>(first_row() + lane % 16, lane / 16);
    const int key_row = keys + chunk_at<kDim>(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int chunk = 0; chunk < kDim / 8; chunk += 2) {
      uint32_t a[kTiles][4];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        ptx::load_matrices(a[tile], moved(query_row, 16 * tile, chunk));
      }
#pragma unroll
      for (int i = 0; i < kKeys / 8; i += 2) {
        uint32_t b[4];
        ptx::load_matrices(b, moved(key_row, 8 * i, chunk));
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          ptx::multiply_add<T>(scores[tile][i], a[tile], b[0], b[1]);
          ptx::multiply_add<T>(scores[tile][i + 1], a[tile], b[2], b[3]);
        }
      }
    }
  }

  /// Applies `ScoreTransform::factor` and the scales of the query and the keys. It uses `__fmul_rn`
  /// for the reason that `RegisterScores::multiply` gives.
  __device__ __forceinline__ static void scale_scores(const Loader& loader, int index,
                                                      const Row& row, int side, Scores& scores) {
    for_each_score(scores, side, [&](float& score, int key) {
      score = __fmul_rn(score, row.query.unit);
      if constexpr (kCoded) {
        const Affine affine = loader.key_affines(index)[first_column() + key];
        score = fmaf(score, affine.scale, row.query.sum * affine.zero);
      }
    });
  }

  __device__ __forceinline__ static void hide(const uint32_t* mask, int side, Scores& scores) {
    const uint32_t words[2] = {mask[0] >> first_column(), mask[1] >> first_column()};
    for_each_score(scores, side, [&](float& score, int key) {
      if ((words[key / 32] >> (key % 32) & 1) == 0) score = kHiddenScore;
    });
  }

  /// Turns a row's scores into weights. Returns the factor by which to rescale its earlier sums.
  __device__ __forceinline__ static float weigh(const Loader& loader, int index, Row& row, int side,
                                                Scores& scores) {
    float maximum = kNoMaximum;
    for_each_score(scores, side, [&](float& score, int) { maximum = fmaxf(maximum, score); });
    maximum = fmaxf(row.maximum, max_of_lanes<4>(maximum) - kLift);
    const float decay = ptx::exp2(row.maximum - maximum);
    row.maximum = maximum;
    row.total *= decay;
    for_each_score(scores, side, [&](float& score, int) {
      score = ptx::exp2(score - maximum);
      row.total += score;
    });
    if constexpr (!kCoded) return decay;

    const float earlier = row.peak * decay;
    float peak = fmaxf(earlier, kLeastPeak);
    row.zeros *= decay;
    for_each_score(scores, side, [&](float& weight, int key) {
      const Affine affine = loader.value_affines(index)[first_column() + key];
      row.zeros = fmaf(weight, affine.zero, row.zeros);
      weight *= affine.scale;
      peak = fmaxf(peak, weight);
    });
    row.peak = max_of_lanes<4>(peak);
    const float inverse = kCodedPeak / row.peak;
    for_each_score(scores, side, [&](float& weight, int) { weight *= inverse; });
    return earlier / row.peak;
  }

  __device__ __forceinline__ void multiply_values(int values, const Scores (&weights)[kTiles]) {
    const int value_row =
        values + chunk_at<kDim>(lane_id() % 16, first_channel() / 8 + lane_id() / 16);
#pragma unroll
    for (int i = 0; i < kKeys / 8; i += 2) {
      // Two 16 x 8 matrices of weights already lie in the lanes as one 16 x 16 operand must.
      uint32_t a[kTiles][4];
#pragma unroll
      for (int j = 0; j < 4 * kTiles; ++j) {
        const float* pair = &weights[j / 4][i + j % 4 / 2][j % 2 * 2];
        a[j / 4][j % 4] = pack(pair[0], pair[1]);
      }
#pragma unroll
      for (int chunk = 0; chunk < kChannels / 8; chunk += 2) {
        uint32_t b[4];
        ptx::load_transposed(b, moved(value_row, 8 * i, chunk));
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          ptx::multiply_add<T>(sums_[tile][chunk], a[tile], b[0], b[1]);
          ptx::multiply_add<T>(sums_[tile][chunk + 1], a[tile], b[2], b[3]);
        }
      }
    }
  }

  Row rows_[kTiles][2];
  float sums_[kTiles][kChannels / 8][4] = {};
};

struct TensorCall {
  AttentionCall call;
  SharedLayout shared;
};

template <Operands kOperands, int kDim, bool kWide>
inline constexpr int kBlockThreads = Tiling(kOperands, kDim, kWide).warps() * kWarp;

template <Operands kOperands, int kDim, bool kWide>
__global__ void __launch_bounds__((kBlockThreads<kOperands, kDim, kWide>), 1)
    tensor_attention_kernel(const __grid_constant__ TensorCall tensor) {
  constexpr Tiling kTiling(kOperands, kDim, kWide);
  using Softmax = WarpSoftmax<kOperands, kDim, kWide>;
  const AttentionCall& call = tensor.call;
  const BlockRows rows(call, blockIdx.x);
  TileLoader<kOperands, kDim, kWide> loader(call, rows, tensor.shared);
  loader.start();
  Softmax softmax(loader);
  const bool has_rows = Softmax::first_row() < rows.count();
  for (int tile = 0; tile * kTiling.keys < rows.job.keys; ++tile) {
    const bool masked = loader.advance(tile);
    if (has_rows) softmax.add(loader, tile, masked, call);
  }
  __syncthreads();
  const bool finite = softmax.store(shared_array<float>());
  const bool redo = __syncthreads_or(!finite && rows.job.hides_keys()) != 0;
  if (call.redo != nullptr && threadIdx.x == 0) call.redo[blockIdx.x] = redo ? 1 : 0;
  if (redo) return;
  for (int row = warp_id(); row < rows.count(); row += kTiling.warps()) {
    float* sums = shared_array<float>() + row * Softmax::kResultFloats;
    finish_row(call, rows.entry(call, row), rows.head(row), sums, sums[kTiling.value_dim],
               sums[kTiling.value_dim + 1]);
  }
}

template <Operands kOperands, int kDim>
void launch_tiles(const AttentionCall& call, bool wide, int64_t jobs, cudaStream_t stream) {
  const Tiling tiling(kOperands, kDim, wide);
  const SharedLayout shared(tiling, call.layer);
  launch(wide ? tensor_attention_kernel<kOperands, kDim, true>
              : tensor_attention_kernel<kOperands, kDim, false>,
         {jobs * call.shape.blocks_per_job(), tiling.warps() * kWarp, shared.bytes}, stream,
         {call, shared});
}

}  // namespace

template <Operands kOperands>
void launch_tensor_attention(const AttentionCall& call, int padded_dim, bool wide, int64_t jobs,
                             cudaStream_t stream) {
  switch (padded_dim) {
    case 64:
      return launch_tiles<kOperands, 64>(call, wide, jobs, stream);
    case 128:
      return launch_tiles<kOperands, 128>(call, wide, jobs, stream);
    case 256:
      return launch_tiles<kOperands, 256>(call, wide, jobs, stream);
    default:
      return launch_tiles<kOperands, kLatentKey>(call, wide, jobs, stream);
  }
}

}  // namespace pagedkv::cuda
