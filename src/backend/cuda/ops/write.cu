// Stores tokens in packed blocks. A warp encodes the key or the value of one head of one token.
#include <algorithm>
#include <cstdint>

#include "backend/cuda/codec.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/ops/params.h"
#include "backend/cuda/ops/routes.cuh"

namespace pagedkv::cuda {
namespace {

constexpr int kWarps = kOperatorThreads / kWarp;

__global__ void __launch_bounds__(kOperatorThreads)
    write_kernel(const __grid_constant__ WriteParams params) {
  const LayerLayout& layer = params.layer;
  const int64_t tokens = params.route.slots.shape[0];
  if (blockIdx.x < params.searches) {
    claim_slots(params.route, tokens, Claims::cleared(shared_array<unsigned>(), blockIdx.x),
                {params.record, params.call});
    return;
  }
  const int64_t index = (blockIdx.x - params.searches) * kWarps + warp_id();
  const int64_t token_rows = int64_t{layer.kv_heads} * layer.planes();
  const int64_t token = index / token_rows;
  if (token >= tokens) return;
  const bool reports = index % token_rows == 0 && lane_id() == 0;
  const RowEnds ends =
      find(params.route, token, nullptr, {reports ? params.record : nullptr, params.call});
  if (!ends.moves) return;

  const bool is_key = index % layer.planes() == 0;
  const auto head = static_cast<int>(index % token_rows / layer.planes());
  const PlaneLayout& plane = is_key ? layer.keys : layer.values;
  float* row = shared_array<float>() + warp_id() * layer.row_floats();
  load_row(is_key ? params.keys : params.values, token, head, plane.dim, row);
  if (is_key) normalize(layer, head, row);
  encode_row(plane, {ends.to.block, ends.to.row}, head, row);
}

}  // namespace

void launch_write(const WriteParams& params, Stream stream) {
  const LayerLayout& layer = params.layer;
  const int64_t rows = params.route.slots.shape[0] * layer.kv_heads * layer.planes();
  const int64_t bytes = std::max(params.searches > 0 ? kSlotsPerSearch / 8 : 0,
                                 kWarps * layer.row_floats() * int64_t{sizeof(float)});
  launch(write_kernel,
         {params.searches + ceil_div(rows, kWarps), kOperatorThreads, static_cast<int>(bytes)},
         stream, params);
}

}  // namespace pagedkv::cuda
