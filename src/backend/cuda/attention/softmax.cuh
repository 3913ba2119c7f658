// The online softmax of 16 rows in the registers of one warp, for every tensor-core kernel.
//
// Of each 16 x 8 matrix of scores or sums a lane holds columns 2c and 2c + 1, where c = lane % 4,
// in row lane / 4 (its "side" 0) and in the row eight below (side 1).
#pragma once

#include <cstdint>
#include <type_traits>

#include "backend/cuda/attention/keys.cuh"

namespace pagedkv::cuda {

template <Operands kOperands>
using OperandType = std::conditional_t<kOperands == Operands::kBFloat16, __nv_bfloat16, __half>;

__device__ __forceinline__ int first_column() { return lane_id() % 4 * 2; }

template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    return bits_as<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

/// Takes tiles of `kKeys` keys, and keeps the weighted sums of `kChannels` channels of the values.
template <Operands kOperands, int kKeys, int kChannels>
class WarpSoftmax {
  static constexpr bool kCoded = kOperands == Operands::kCodes;
  // The greatest weight is 2 to this power, so that far smaller ones survive in float16.
  static constexpr float kLift = kOperands == Operands::kFloat16 ? 7 : 0;
  static constexpr float kCodedPeak = 128;
  static constexpr float kLeastPeak = 1e-35F;

  struct Row {
    QueryScale query;
    float maximum = kNoMaximum;
    float total = 0;  // Of this lane's columns, until `settle`.
    float decay = 1;  // What `rescale` has yet to multiply the sums by.
    // These two serve codes. Each weight is multiplied by its value's scale, and `peak` is the
    // largest such product. The sums count units of peak / kCodedPeak, so that the products fit
    // float16 whatever the scales are.
    float peak = kLeastPeak;
    float zeros = 0;  // The weighted zero points of this lane's columns.
  };

  /// Those of a lane's two columns, which one instruction loads.
  struct alignas(kChunk) AffinePair {
    Affine of[2];
  };

 public:
  using Scores = float[kKeys / 8][4];
  using Weights = uint32_t[kKeys / 16][4];

  /// Takes the block's rows from `first_row` on, once their `QueryTile` is prepared.
  __device__ __forceinline__ void start(const QueryLayout& queries, int first_row) {
    first_row_ = first_row;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      rows_[side].query = shared_array<QueryScale>(queries.scales)[row_index(side)];
    }
  }

  /// Turns the dot products with the tile that begins at `first_key` into weights, in the first
  /// `kSides` sides. It does not touch the sums, to which tensor cores may still be adding.
  template <int kSides = 2>
  __device__ __forceinline__ void weigh(const TensorCall& tensor, const BlockRows& rows,
                                        int first_key, int header, Scores& scores) {
    const auto* affines = shared_array<AffinePair>(header + TileHeader::kAffines) + lane_id() % 4;
    // It uses `__fmul_rn` for the reason that `RegisterScores::multiply` gives.
    for_each_score<kSides>(scores, [&](float& score, int side, int key) {
      const QueryScale& query = rows_[side].query;
      score = __fmul_rn(score, query.unit);
      if constexpr (kCoded) {
        const Affine affine = centred(affines, key, tensor.key_centre);
        score = fmaf(score, affine.scale, fmaf(query.sum, affine.zero, query.offset));
      }
    });
    transform_scores(tensor.call, [&](const auto& action) {
      for_each_score<kSides>(scores, [&](float& score, int, int) { action(score); });
    });
    if (first_key < rows.unmasked_start || first_key + kKeys > rows.unmasked_stop) {
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        hide(tensor.call, rows, first_key, header, side, scores);
      }
    }
    exponentiate<kSides>(scores);
    if constexpr (kCoded) scale_weights<kSides>(affines + kKeys / 2, tensor.value_centre, scores);
  }

  /// Brings the sums in line with the last weights, and rounds those for the tensor cores.
  __device__ __forceinline__ void rescale(const Scores& scores, Weights& weights) {
    // Two 16 x 8 matrices of weights already lie in the lanes as one 16 x 16 operand must.
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const float* pair = &scores[i / 2][i % 2 * 2];
      weights[i / 4][i % 4] = pack_pair<OperandType<kOperands>>(pair[0], pair[1]);
    }
    // Late tiles seldom bring a new maximum.
    if (__any_sync(kAllLanes, rows_[0].decay != 1 || rows_[1].decay != 1) == 0) return;
    for_each_sum([&](float& sum, int side) { sum *= rows_[side].decay; });
  }

  /// Ends the softmax. Returns whether this lane's sums are all finite.
  __device__ __forceinline__ bool settle() {
#pragma unroll
    for (Row& row : rows_) {
      row.total = sum_of_lanes<4>(row.total);
      if constexpr (kCoded) row.zeros = sum_of_lanes<4>(row.zeros);
    }
    float nan_checks[2] = {};
    for_each_sum([&](float& sum, int side) {
      if constexpr (kCoded) sum = fmaf(sum, rows_[side].peak / kCodedPeak, rows_[side].zeros);
      nan_checks[side] = fmaf(sum, 0.0F, nan_checks[side]);
    });
    return nan_checks[0] + nan_checks[1] == 0;
  }

  /// Writes rows of `dim` sums, a maximum and a total, with `kResultPadding`. This warp's sums
  /// begin at `first_channel`, and `channel(matrix, column)` gives their order.
  template <class Channel>
  __device__ __forceinline__ void store(float* results, int dim, int first_channel,
                                        const Channel& channel) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float* result = results + row_index(side) * (dim + kResultPadding);
#pragma unroll
      for (int i = 0; i < kChannels / 4; ++i) {
        result[first_channel + channel(i / 2, first_column() + i % 2)] =
            sums[i / 2][2 * side + i % 2];
      }
      if (first_channel + first_column() == 0) {
        result[dim] = rows_[side].maximum;
        result[dim + 1] = rows_[side].total;
      }
    }
  }

  /// Does the work of `finish_row` from registers. It needs `TensorCall::stores_pairs`.
  __device__ __forceinline__ void finish(const AttentionCall& call, const BlockRows& rows,
                                         int first_channel) const {
    const int first = first_channel + first_column();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (row_index(side) >= rows.count()) continue;
      const JobToken entry = rows.entry(call, row_index(side));
      const int head = rows.head(row_index(side));
      const RowTarget target(call, entry, head, rows_[side].maximum, rows_[side].total, first == 0);
      const auto write = [&](auto* to, const auto& convert) {
#pragma unroll
        for (int i = 0; i < kChannels / 8; ++i) {
          if (first + 8 * i >= call.layer.values.dim) continue;
          to[first / 2 + 4 * i] =
              convert(sums[i][2 * side] * target.factor, sums[i][2 * side + 1] * target.factor);
        }
      };
      auto* out = reinterpret_cast<uint32_t*>(call.out.at(entry.token, head));
      if (target.part != nullptr) {
        write(reinterpret_cast<float2*>(target.part), [](float x, float y) {
          return float2{x, y};
        });
      } else if (call.out.dtype == DType::kFloat16) {
        write(out, [](float x, float y) { return pack_pair<__half>(x, y); });
      } else {
        write(out, [](float x, float y) { return pack_pair<__nv_bfloat16>(x, y); });
      }
    }
  }

  float sums[kChannels / 8][4] = {};

 private:
  [[nodiscard]] __device__ int row_index(int side) const {
    return first_row_ + side * 8 + lane_id() / 4;
  }

  /// Calls `action(score, side, key)` for this lane's scores. `key` counts from `first_column`.
  template <int kSides, class Action>
  __device__ __forceinline__ static void for_each_score(Scores& scores, const Action& action) {
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kSides; ++j) action(scores[i][j], j / 2, 8 * i + j % 2);
    }
  }

  template <class Action>
  __device__ __forceinline__ void for_each_sum(const Action& action) {
#pragma unroll
    for (int i = 0; i < kChannels / 2; ++i) action(sums[i / 4][i % 4], i % 4 / 2);
  }

  /// The `Affine` of `key`, for codes from which `centre` has been subtracted.
  __device__ __forceinline__ static Affine centred(const AffinePair* affines, int key,
                                                   float centre) {
    const AffinePair pair = affines[key / 2];
    const Affine affine = pair.of[key % 2];
    return {affine.scale, fmaf(centre, affine.scale, affine.zero)};
  }

  /// The four lanes of a row each make the mask of 32 keys, and then share them.
  __device__ __forceinline__ void hide(const AttentionCall& call, const BlockRows& rows,
                                       int first_key, int header, int side, Scores& scores) const {
    constexpr int kWords = (kKeys + kWarp - 1) / kWarp;
    const int word = ptx::unhoisted(lane_id()) & (kWords - 1);
    const int token =
        rows.entry(call, min(ptx::unhoisted(row_index(side)), ptx::unhoisted(rows.count()) - 1))
            .token;
    const int count = min(rows.keys - first_key - word * kWarp, min(kKeys, int{kWarp}));
    const uint32_t mine =
        visible_keys(call, call.queries[token], shared_array<SpanKey>(header)[word], count);
    uint32_t mask[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) mask[i] = from_lane<4>(mine, i) >> first_column();
    for_each_score<2>(scores, [&](float& score, int its_side, int key) {
      if (its_side == side && (mask[key / kWarp] >> key % kWarp & 1) == 0) score = kHiddenScore;
    });
  }

  template <int kSides>
  __device__ __forceinline__ void exponentiate(Scores& scores) {
    // Two maxima for each side make two chains of instructions, which can overlap.
    float maxima[2][2] = {{kNoMaximum, kNoMaximum}, {kNoMaximum, kNoMaximum}};
    for_each_score<kSides>(scores, [&](float score, int side, int key) {
      maxima[side][key % 2] = fmaxf(maxima[side][key % 2], score);
    });
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      Row& row = rows_[side];
      const float of_tile = max_of_lanes<4>(fmaxf(maxima[side][0], maxima[side][1]));
      const float maximum = fmaxf(row.maximum, of_tile - kLift);
      row.decay = ptx::exp2(row.maximum - maximum);
      row.maximum = maximum;
      row.total *= row.decay;
    }
    for_each_score<kSides>(scores, [&](float& score, int side, int) {
      score = ptx::exp2(score - rows_[side].maximum);
      rows_[side].total += score;
    });
  }

  /// Multiplies each weight by its value's scale, and sums the weighted zero points.
  template <int kSides>
  __device__ __forceinline__ void scale_weights(const AffinePair* affines, float centre,
                                                Scores& weights) {
    float peaks[2] = {kLeastPeak, kLeastPeak};
#pragma unroll
    for (int side = 0; side < kSides; ++side) rows_[side].zeros *= rows_[side].decay;
    for_each_score<kSides>(weights, [&](float& weight, int side, int key) {
      const Affine affine = centred(affines, key, centre);
      rows_[side].zeros = fmaf(weight, affine.zero, rows_[side].zeros);
      weight *= affine.scale;
      peaks[side] = fmaxf(peaks[side], weight);
    });
    float inverses[2] = {};
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      Row& row = rows_[side];
      const float earlier = row.peak * row.decay;
      row.peak = fmaxf(earlier, max_of_lanes<4>(peaks[side]));
      inverses[side] = kCodedPeak / row.peak;
      row.decay = earlier / row.peak;
    }
    for_each_score<kSides>(weights,
                           [&](float& weight, int side, int) { weight *= inverses[side]; });
  }

  int first_row_ = 0;
  Row rows_[2];
};

}  // namespace pagedkv::cuda
