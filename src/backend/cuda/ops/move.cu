// The one kernel behind every operator: a strided copy, or conversion, of rows along a route.
#include <algorithm>
#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <variant>

#include "backend/cuda/launch.cuh"
#include "backend/cuda/ops/params.h"
#include "backend/cuda/ops/routes.cuh"
#include "backend/cuda/ops/units.cuh"
#include "backend/cuda/ptx.cuh"

namespace pagedkv::cuda {
namespace {

constexpr int64_t kNowhere = INT64_MIN;

/// Where a row starts on each side. If `from` is `kNowhere` the row is filled with zeros, and if
/// `to` is, it is skipped.
struct alignas(16) RowOffsets {
  int64_t from;
  int64_t to;
};

struct Shared {
  int64_t group_rows[kLengthGroups];
  union {
    RowOffsets rows[kOperatorThreads];
    unsigned claims[kSlotsPerSearch / 32];  // Allocated only for a grid that searches.
  };
};

template <size_t kIndex = 0, class Body>
__device__ __forceinline__ auto with_route(const Route& route, const Body& body) {
  if constexpr (kIndex + 1 < std::variant_size_v<Route>) {
    if (route.index() != kIndex) return with_route<kIndex + 1>(route, body);
  }
  return body(*std::get_if<kIndex>(&route));
}

/// One thread's share of a tile: a unit in every `step`th row.
struct Column {
  const std::byte* from;
  std::byte* to;
  const RowOffsets* rows;
  int first;
  int step;
  int end;

  /// Loads several units before it stores one, so that enough loads are in flight.
  template <class In, class Convert>
  __device__ __forceinline__ void move(const Convert& convert) const {
    constexpr int kAhead = sizeof(In) > 16 ? 2 : 4;
    for (int row = first; row < end; row += kAhead * step) {
      In units[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int64_t offset = row + i * step < end ? rows[row + i * step].from : kNowhere;
        units[i] = In{};
        if (offset != kNowhere) units[i] = *reinterpret_cast<const In*>(from + offset);
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int64_t offset = row + i * step < end ? rows[row + i * step].to : kNowhere;
        using Out = decltype(convert(units[i]));
        if (offset != kNowhere) *reinterpret_cast<Out*>(to + offset) = convert(units[i]);
      }
    }
  }
};

template <int kBytes = 16>
__device__ __forceinline__ void copy(const Column& column, int bytes) {
  if constexpr (kBytes > 1) {
    if (bytes != kBytes) return copy<kBytes / 2>(column, bytes);
  }
  using Bytes = Unit<1, kBytes>;
  column.move<Bytes>([](const Bytes& unit) { return unit; });
}

template <class Wide, int kLanes>
__device__ __forceinline__ void convert(const Column& column, const TiledPart& part, bool storing,
                                        float scale) {
  using Floats = Unit<Wide::kSize, kLanes>;
  using Codes = Unit<1, kLanes>;
  const bool e4m3 = (storing ? part.to_type : part.from_type) == DType::kFloat8E4M3;
  const bool divide = part.scaling == Scaling::kDivide;
  if (storing) {
    column.move<Floats>([&](const Floats& floats) {
      Codes codes{};
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        const float value = Wide::widen(floats.get(i));
        const uint32_t sign = floats.get(i) >> (8 * Wide::kSize - 8) & 0x80U;
        codes.put(i, sign | unsigned_float8(divide ? value / scale : value * scale, e4m3));
      }
      return codes;
    });
  } else {
    column.move<Codes>([&](const Codes& codes) {
      Floats floats{};
#pragma unroll
      for (int i = 0; i < kLanes; ++i)
        floats.put(i, scaled_float8<Wide>(codes.get(i), e4m3, scale));
      return floats;
    });
  }
}

__device__ __forceinline__ void convert(const Column& column, const TiledPart& part, int64_t head,
                                        Reporter report) {
  const ScaleList& scales = part.scales;
  const float scale = scales.data != nullptr ? scales.data[head * scales.stride] : part.scale;
  if (!(scale > 0 && scale <= FLT_MAX)) {
    report(
        {Fault::Kind::kScale, scales.name, scales.stride != 0 ? head : 0, __float_as_uint(scale)});
    return;
  }
  const bool storing = part.to_type == DType::kFloat8E4M3 || part.to_type == DType::kFloat8E5M2;
  with_wide_float(storing ? part.from_type : part.to_type, [&](auto wide) {
    if (part.unit_size == 1) {
      convert<decltype(wide), 1>(column, part, storing, scale);
    } else {
      convert<decltype(wide), kConvertedLanes>(column, part, storing, scale);
    }
  });
}

template <bool kConverts>
__device__ __forceinline__ void move_tile(const MoveParams& params, const TiledPart& part,
                                          int64_t tile, Shared& shared) {
  const int thread = static_cast<int>(threadIdx.x);
  const int64_t first_row = tile / part.tiles_across * part.tile_rows;
  const int64_t first_column = tile % part.tiles_across * part.tile_columns;
  const int rows = static_cast<int>(std::min<int64_t>(part.tile_rows, params.rows - first_row));
  if (thread < rows) {
    const Reporter report{first_column == 0 ? params.record : nullptr, params.call};
    const RowEnds ends = with_route(params.route, [&](const auto& route) {
      return find(route, first_row + thread, shared.group_rows, report);
    });
    RowOffsets offsets{kNowhere, kNowhere};
    if (ends.moves) offsets.to = ends.to.block * part.to.block + ends.to.row * part.to.row;
    if (ends.moves && ends.from.block != kZeroBlock) {
      offsets.from = ends.from.block * part.from.block + ends.from.row * part.from.row;
    }
    shared.rows[thread] = offsets;
  }
  __syncthreads();

  const int step = kOperatorThreads / part.tile_columns;
  const int first = thread / part.tile_columns;
  const int64_t index = first_column + thread % part.tile_columns;
  if (first < step && index < part.columns) {
    const int64_t unit = index % part.units;
    const int64_t chunk = index / part.units % part.chunks;
    const int64_t head = index / part.units / part.chunks;
    const auto start = [&](const auto& side) {
      return side.data + (head * side.head + chunk * side.chunk + unit * side.unit);
    };
    const Column column{start(part.from), start(part.to), shared.rows, first, step, rows};
    if constexpr (kConverts) {
      convert(column, part, head, {first_row + first == 0 ? params.record : nullptr, params.call});
    } else {
      copy(column, part.unit_size);
    }
  }
  __syncthreads();
}

template <bool kConverts>
__global__ void __launch_bounds__(kOperatorThreads, kConverts ? 3 : 4)
    move_rows(const __grid_constant__ MoveParams params) {
  Shared& shared = *reinterpret_cast<Shared*>(ptx::shared_memory());
  const int64_t block = blockIdx.x;
  const bool in_order = with_route(params.route, [&](const auto& route) {
    return check_lengths(route, shared.group_rows,
                         {block == 0 ? params.record : nullptr, params.call});
  });
  if (__syncthreads_or(in_order ? 0 : 1) != 0) return;

  if (block < params.searches) {
    const Claims claims = Claims::cleared(shared.claims, block);
    with_route(params.route, [&](const auto& route) {
      claim_slots(route, params.rows, claims, {params.record, params.call});
    });
    return;
  }
  int part = 0;
  for (int64_t tile = block - params.searches; tile < params.tiles;
       tile += gridDim.x - params.searches) {
    while (part + 1 < params.part_count && tile >= params.parts[part + 1].first_tile) ++part;
    move_tile<kConverts>(params, params.parts[part], tile - params.parts[part].first_tile, shared);
  }
}

}  // namespace

void launch_move(const MoveParams& params, int64_t tile_blocks, Stream stream) {
  const size_t bytes =
      params.searches > 0 ? sizeof(Shared) : offsetof(Shared, rows) + sizeof(Shared::rows);
  launch(params.parts[0].scaling != Scaling::kNone ? move_rows<true> : move_rows<false>,
         {params.searches + tile_blocks, kOperatorThreads, static_cast<int>(bytes)}, stream,
         params);
}

}  // namespace pagedkv::cuda
